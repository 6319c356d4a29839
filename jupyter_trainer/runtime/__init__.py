"""What runs inside a job. It uses only the standard library and cloudpickle, on Python 3.10 or later."""
