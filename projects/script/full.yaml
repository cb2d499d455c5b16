# A longer measurement of your script, for small differences. Give it with -P script=train.py.
workload: script
warmup: 10
steps: 50
