# Example Prometheus rules for cacheguard. Adjust the thresholds to your traffic.
groups:
  - name: cacheguard
    rules:
      - alert: CacheguardRedisAway
        expr: cacheguard_redis_up == 0 or sum without (model, reason) (rate(cacheguard_bypasses_total{reason="redis away"}[1m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} can't reach Redis, so its reads go to the database."

      - alert: CacheguardBreakerFlapping
        expr: increase(cacheguard_breaker_changes_total{to="open"}[15m]) > 20
        labels: {severity: warning}
        annotations:
          summary: "The breakers of {{ $labels.instance }} keep opening. Look at Redis's slow log."

      - alert: CacheguardNotAudited
        expr: sum(rate(cacheguard_bypasses_total{reason="not audited"}[1m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The audit fails, so nothing is served. Run: manage.py cacheguard status"

      - alert: CacheguardTableNotServed
        expr: max by (database) (cacheguard_unserved_tables) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A guarded table in {{ $labels.database }} is not served. Run: manage.py cacheguard status"

      - alert: CacheguardWritesMissRedis
        expr: sum by (instance) (rate(cacheguard_recorded_writes_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} commits without reaching Redis."

      # Audits run only while there are reads, so a backlog on an idle site is no fault.
      - alert: CacheguardBacklog
        expr: max by (database) (cacheguard_audit_backlog) > 1000 and on () sum(rate(cacheguard_reads_total{outcome!="bypass"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The audit of {{ $labels.database }} is not keeping up with its writes."

      - alert: CacheguardDegraded
        expr: sum by (model) (rate(cacheguard_reads_total{outcome="fallback"}[1m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Reads of {{ $labels.model }} are refused, or answered by a fallback."

      - alert: CacheguardManyMisses
        expr: >
          sum by (model) (rate(cacheguard_reads_total{outcome="miss"}[10m]))
            / sum by (model) (rate(cacheguard_reads_total{outcome!="bypass"}[10m])) > 0.5
          and sum by (model) (rate(cacheguard_reads_total{outcome="miss"}[10m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Most cacheable reads of {{ $labels.model }} miss."

      - alert: CacheguardRedisNearlyFull
        expr: max by (shard) (cacheguard_redis_memory_bytes / (cacheguard_redis_max_memory_bytes > 0)) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Redis uses over 90% of its maxmemory."
