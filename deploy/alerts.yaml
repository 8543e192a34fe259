# Prometheus alert rules. They take one `job` to be one application: one store and namespace.
# The runbooks are in docs/operations.md.
groups:
  - name: onceward
    rules:
      # Every instance counts the same keys in the store, hence max and not sum.
      - alert: OncewardUnknownKeys
        expr: max by (job) (onceward_unknown_keys) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job }} has {{ $value }} keys whose outcome is unknown"
          description: >-
            Their retries may be held until someone settles them. Start with `onceward keys list --state unknown`,
            and follow the runbook "An unknown key".

      # Keys that rerun or recovery has settled never stay in the gauge.
      - alert: OncewardUnknownOutcomes
        expr: sum by (job) (increase(onceward_operations_total{outcome="unknown"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Calls in {{ $labels.job }} ended with an unknown outcome, or met one"
          description: Look for timeouts, broken connections and crashes in the application.

      - alert: OncewardSuperseded
        expr: sum by (job) (increase(onceward_operations_total{outcome="superseded"}[1h])) > 0
        labels: { severity: critical }
        annotations:
          summary: "An effect in {{ $labels.job }} may have happened twice"
          description: >-
            A result came after its key was released or taken over. The log names the key; follow the runbook
            "A superseded attempt".

      - alert: OncewardStoreFailing
        expr: sum by (job) (rate(onceward_store_errors_total[2m])) > 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "The store of {{ $labels.job }} keeps failing"
          description: Keyed calls are refused and nothing runs. Follow the runbook "A store outage".

      # An instance that started after a loss can't know of it, hence max.
      - alert: OncewardStoreUnfit
        expr: max by (job) (onceward_store_unfit) > 0
        labels: { severity: critical }
        annotations:
          summary: "The store of {{ $labels.job }} is unfit or has lost its records"
          description: >-
            Keyed calls are refused. Do not restart the instances; follow the runbook "A store that is unfit or has
            lost its records".

      - alert: OncewardResultsDropped
        expr: sum by (job) (increase(onceward_dropped_results_total[1h])) > 0
        labels: { severity: warning }
        annotations:
          summary: "The store of {{ $labels.job }} would not take some results"
          description: >-
            Their keys are done, and retries get no result. The log names them. Raise the store's limit on the size
            of a write, or lower `limits.response`.

      - alert: OncewardStoreErrors
        expr: sum by (job) (increase(onceward_operations_total{outcome="store_error"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Calls in {{ $labels.job }} met a store error or an unreadable record"
          description: If the store is healthy, look in the log for a missing or wrong encryption key.

      - alert: OncewardCompletionsDelayed
        expr: sum by (job) (increase(onceward_delayed_completions_total[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job }} gave answers before the store had them"
          description: Do not restart it until the store is back, or those keys become unknown.
