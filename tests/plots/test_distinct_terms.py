import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from resvae.pl._enrichment import _choose_terms


@given(st.lists(st.sets(st.sampled_from("abcdefgh"), min_size=1), min_size=1, max_size=8))
def test_a_term_is_drawn_exactly_if_half_of_its_genes_are_new(sets):
    table = pd.DataFrame({"column": 0, "term": [f"t{n}" for n in range(len(sets))], "genes": list(map(";".join, sets))})
    table["pval_adj"] = table.index / 100
    drawn = _choose_terms(table, len(sets), 0.5)
    for row, genes in enumerate(sets):
        earlier = set().union(*(sets[other] for other in range(row) if f"t{other}" in drawn))
        assert (f"t{row}" in drawn) == (len(genes - earlier) >= len(genes) / 2)
    assert _choose_terms(table, 3, 1).tolist() == table["term"][:3].tolist()
