"""Live migration that keeps guests protected: plan and run a migration, and drain a host."""
