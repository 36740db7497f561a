from ._bed import write_bed as write_bed
from ._gmt import write_gmt as write_gmt
from ._report import report as report
from ._table import write_table as write_table
from ._write_bedpe import write_bedpe as write_bedpe
