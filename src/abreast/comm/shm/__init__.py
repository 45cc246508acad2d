"""The transport for CPU workers on one Linux host, through shared memory."""
