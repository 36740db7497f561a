from ._bifurcation import bifurcation as bifurcation
from ._multiome import multiome as multiome
from ._planted import planted_markers as planted_markers
from ._study import donor_study as donor_study
