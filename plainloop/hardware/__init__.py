"""Processes, DDP and FSDP2, memory, and stop signals."""
