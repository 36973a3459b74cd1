"""The public classes and functions. They check arguments and hand the work to the runtime."""
