"""The remote query engines, PostgreSQL and Spark, and their SQL dialects."""
