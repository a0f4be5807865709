"""The processor job. docs/architecture.md says which file decides what, and who owns which state."""
