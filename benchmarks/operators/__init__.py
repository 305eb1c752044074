"""Checks the generator against eager on PyTorch's own operator samples, `op_db`."""
