"""The executors that run the loop in this process: one blocking, one for asyncio."""
