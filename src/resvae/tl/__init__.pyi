from ._ensemble import ensemble as ensemble
from ._select import select as select
