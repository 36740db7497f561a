from ._features import feature_sets as feature_sets
from ._features import features as features
from ._statistics import statistics as statistics
from ._table import table as table
from ._weights import weights as weights
