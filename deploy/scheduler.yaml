# Options for the systemd unit. Every flag of `eplb scheduler` can stand here.
host: 127.0.0.1  # for ranks on other hosts, give this host's address, and set tls_cert and tls_key
port: 50001
metrics_port: 9464
log_format: json
