"""Reading what earlier releases stored. No other module knows their formats."""

from .config import migrate_config
from .format2 import Migrated, migrate_entries

__all__ = ["Migrated", "migrate_config", "migrate_entries"]
