# For `promtool test rules`: each shipped rule is quiet until its trouble begins, and then fires once.
rule_files: [../../../../deploy/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'onceward_unknown_keys{job="shop", instance="a"}', values: 0x9 2x20 }
      - { series: 'onceward_unknown_keys{job="shop", instance="b"}', values: 0x9 2x20 }
      - { series: 'onceward_operations_total{job="shop", outcome="unknown"}', values: 0x9 0+1x20 }
      - { series: 'onceward_operations_total{job="shop", outcome="store_error"}', values: 0x9 0+1x20 }
      - { series: 'onceward_operations_total{job="shop", outcome="superseded"}', values: 0x9 0+1x20 }
      - { series: 'onceward_operations_total{job="shop", outcome="success"}', values: 0+99x30 }
      - { series: 'onceward_store_errors_total{job="shop"}', values: 0x9 0+5x20 }
      - { series: 'onceward_delayed_completions_total{job="shop"}', values: 0x9 0+1x20 }
      - { series: 'onceward_store_unfit{job="shop", instance="a"}', values: 0x9 1x20 }
      - { series: 'onceward_store_unfit{job="shop", instance="b"}', values: 0x30 }
      - { series: 'onceward_dropped_results_total{job="shop"}', values: 0x9 0+1x20 }
    promql_expr_test:
      - expr: ALERTS
        eval_time: 9m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="OncewardUnknownKeys"}', value: 1 }
          - { labels: '{alertname="OncewardUnknownOutcomes"}', value: 1 }
          - { labels: '{alertname="OncewardSuperseded"}', value: 1 }
          - { labels: '{alertname="OncewardStoreFailing"}', value: 1 }
          - { labels: '{alertname="OncewardStoreUnfit"}', value: 1 }
          - { labels: '{alertname="OncewardResultsDropped"}', value: 1 }
          - { labels: '{alertname="OncewardStoreErrors"}', value: 1 }
          - { labels: '{alertname="OncewardCompletionsDelayed"}', value: 1 }
