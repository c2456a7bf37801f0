"""Drop-ins for other projects' loaders. Each translates arguments in and keys out; the engine is the same."""
