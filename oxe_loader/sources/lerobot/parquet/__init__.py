"""Small columns, and the places of large values, in parquet files."""
