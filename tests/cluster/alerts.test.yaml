# For `promtool test rules`: each alert is silent while all is well, and fires when it is not.
rule_files: [../../charts/turnout/alerts/rules.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="turnout", namespace="shop", switch="default"}', values: 1x10 0x10}
    alert_rule_test:
      - {alertname: TurnoutSwitchDown, eval_time: 9m}
      - alertname: TurnoutSwitchDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: shop, switch: default}
            exp_annotations:
              summary: 'Switch shop/default does not answer scrapes.'
              runbook: 'Look at the pod''s events and log. Its messages are safe on its volume.'
  - interval: 1m
    input_series:
      - {series: 'turnout_store_up{namespace="shop", switch="default"}', values: 1x10 0x10}
    alert_rule_test:
      - {alertname: TurnoutStoreDown, eval_time: 9m}
      - alertname: TurnoutStoreDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: shop, switch: default}
            exp_annotations:
              summary: 'Switch shop/default cannot open its store, and refuses all work.'
              runbook: 'The log names the failing write. Check the volume; the switch resumes by itself.'
  - interval: 1m
    input_series:
      - {series: 'turnout_store_damage_total{namespace="shop", switch="default"}', values: 0x10 1x10}
    alert_rule_test:
      - {alertname: TurnoutStoreDamaged, eval_time: 9m}
      - alertname: TurnoutStoreDamaged
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: shop, switch: default}
            exp_annotations:
              summary: 'Switch shop/default found damage in its store.'
              runbook: 'Check the disk, read the log and `turnout dlq list --reason MESSAGE_DAMAGED`, and restore a backup if you need what was lost. A restart clears the alert.'
  - interval: 1m
    input_series:
      - {series: 'turnout_store_free_bytes{namespace="shop", switch="default"}', values: 30x10 20x10}
      - {series: 'turnout_store_capacity_bytes{namespace="shop", switch="default"}', values: 100x21}
    alert_rule_test:
      - {alertname: TurnoutVolumeFilling, eval_time: 9m}
      - alertname: TurnoutVolumeFilling
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, switch: default}
            exp_annotations:
              summary: 'Switch shop/default has less than a quarter of its volume left.'
              runbook: 'Find the backlog with `turnout queue`, purge dead letters, or raise `storage.size`.'
  - interval: 1m
    input_series:
      - {series: 'turnout_messages_refused_total{namespace="shop", switch="default", reason="QUEUE_FULL"}', values: 0x10 1+1x10}
      - {series: 'turnout_messages_refused_total{namespace="shop", switch="default", reason="NO_ROUTE"}', values: 0+1x21}
    alert_rule_test:
      - {alertname: TurnoutRefusingMessages, eval_time: 9m}
      - alertname: TurnoutRefusingMessages
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, switch: default, reason: QUEUE_FULL}
            exp_annotations:
              summary: 'Switch shop/default refuses messages with QUEUE_FULL.'
              runbook: 'Bring the absent receiver back, or raise `queueMax` or `storage.size`.'
  - interval: 1m
    input_series:
      - {series: 'turnout_route_oldest_age_seconds{namespace="shop", switch="default", route="orders"}', values: 3000+60x21}
    alert_rule_test:
      - {alertname: TurnoutBacklogAging, eval_time: 9m}
      - alertname: TurnoutBacklogAging
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, switch: default, route: orders}
            exp_annotations:
              summary: 'Route orders of shop/default has a delivery that is over an hour old.'
              runbook: '`turnout queue` shows whether its destination is absent, failing or held.'
  - interval: 1m
    input_series:
      - {series: 'turnout_dead_letters_total{namespace="shop", switch="default", reason="RETRY_EXHAUSTED"}', values: 0x10 1x10}
      - {series: 'turnout_dead_letters_total{namespace="shop", switch="default", reason="POLICY_DENIED"}', values: 0+1x21}
    alert_rule_test:
      - {alertname: TurnoutDeadLetters, eval_time: 9m}
      - alertname: TurnoutDeadLetters
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, switch: default, reason: RETRY_EXHAUSTED}
            exp_annotations:
              summary: 'Switch shop/default has new dead letters with RETRY_EXHAUSTED.'
              runbook: 'Read the cause with `turnout dlq list`, fix it, then `turnout dlq replay`.'
  - interval: 1m
    input_series:
      - {series: 'turnout_transport_up{namespace="shop", switch="default", transport="mqtt"}', values: 1x10 0x10}
    alert_rule_test:
      - {alertname: TurnoutTransportDown, eval_time: 9m}
      - alertname: TurnoutTransportDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, switch: default, transport: mqtt}
            exp_annotations:
              summary: 'Transport mqtt of shop/default is not connected.'
              runbook: 'The switch''s log names the cause. Deliveries wait until their TTL.'
  - interval: 1m
    input_series:
      - {series: 'turnout_operator_leader', values: 1x10 0x10}
    alert_rule_test:
      - {alertname: TurnoutOperatorHasNoLeader, eval_time: 9m}
      - alertname: TurnoutOperatorHasNoLeader
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: 'No Turnout operator is leading, so changes are not applied.'
              runbook: 'Look at the operator''s pods and log. Switches keep forwarding meanwhile.'
  - interval: 1m
    input_series:
      - {series: 'turnout_operator_resources{kind="Route", ready="false"}', values: 0x9 1x11}
    alert_rule_test:
      - {alertname: TurnoutResourcesNotReady, eval_time: 9m}
      - alertname: TurnoutResourcesNotReady
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, kind: Route}
            exp_annotations:
              summary: 'A Route has not been Ready for ten minutes.'
              runbook: '`kubectl get turnout -A` shows which, and `kubectl describe` how to fix it.'
  - interval: 1m
    input_series:
      - {series: 'turnout_operator_certificate_expiry_timestamp_seconds{switch_namespace="shop", switch="default"}', values: 605400x21}
    alert_rule_test:
      - {alertname: TurnoutCertificateExpiring, eval_time: 9m}
      - alertname: TurnoutCertificateExpiring
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, switch_namespace: shop, switch: default}
            exp_annotations:
              summary: 'The certificate of Switch shop/default runs out within a week.'
              runbook: 'It should have renewed by itself: the operator''s log says why it did not.'
