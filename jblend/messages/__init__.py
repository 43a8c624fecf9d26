"""The plain data that the engine, the scheduler and a back end pass to each other."""
