"""What runs inside the measured process. Standard library only, Python 3.10 and newer."""
