"""The HTTP server, the Prometheus exporter and the dashboard."""
