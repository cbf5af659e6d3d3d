"""Large jobs: any DATA in and Parquet parts out, in one process or on a Ray cluster, resumed after any kill."""
