from tests.cuda import driver

# A driver cannot be unloaded, so the suite runs only in the tiers that set MESHRDMA_TEST_CUDA.
collect_ignore = ["suite" if driver.KIND is None else "test_declarations.py"]
