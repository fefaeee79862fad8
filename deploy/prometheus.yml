# The alert rules expect the scrape job to be named eplb.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: eplb
    static_configs:
      - targets: ["127.0.0.1:9464"]
