# An example that scrapes the local exporter. Copy both sections into your Prometheus configuration.

rule_files:
  - alerts.yml

scrape_configs:
  # The alert rules select this job name.
  - job_name: epti
    scrape_interval: 30s
    static_configs:
      - targets: ["127.0.0.1:9784"]
