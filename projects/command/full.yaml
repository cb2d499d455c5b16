# A longer measurement of your command, for small differences. Give it with -P cmd=./program.
workload: command
steps: 10
