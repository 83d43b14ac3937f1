"""The compiled form of rules: typed values in one frozen, serialisable DAG."""
