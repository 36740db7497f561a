"""The stored layout, its migration, its tables and what scanpy sees."""
