# Prometheus rules. tests/cluster/alerts.test.yaml tests each.
groups:
  - name: turnout
    rules:
      - alert: TurnoutSwitchDown
        expr: 'min by (namespace, switch) (up{job="turnout"}) == 0'
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: 'Switch {{ $labels.namespace }}/{{ $labels.switch }} does not answer scrapes.'
          runbook: 'Look at the pod''s events and log. Its messages are safe on its volume.'
      - alert: TurnoutStoreDown
        expr: 'min by (namespace, switch) (turnout_store_up) == 0'
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: 'Switch {{ $labels.namespace }}/{{ $labels.switch }} cannot open its store, and refuses all work.'
          runbook: 'The log names the failing write. Check the volume; the switch resumes by itself.'
      - alert: TurnoutStoreDamaged
        expr: 'max by (namespace, switch) (turnout_store_damage_total) > 0'
        labels: {severity: critical}
        annotations:
          summary: 'Switch {{ $labels.namespace }}/{{ $labels.switch }} found damage in its store.'
          runbook: 'Check the disk, read the log and `turnout dlq list --reason MESSAGE_DAMAGED`, and restore a backup if you need what was lost. A restart clears the alert.'
      - alert: TurnoutVolumeFilling
        expr: 'min by (namespace, switch) (turnout_store_free_bytes / turnout_store_capacity_bytes) < 0.25'
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Switch {{ $labels.namespace }}/{{ $labels.switch }} has less than a quarter of its volume left.'
          runbook: 'Find the backlog with `turnout queue`, purge dead letters, or raise `storage.size`.'
      - alert: TurnoutRefusingMessages
        expr: 'sum by (namespace, switch, reason) (rate(turnout_messages_refused_total{reason=~"QUEUE_FULL|STORE_FULL"}[5m])) > 0'
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Switch {{ $labels.namespace }}/{{ $labels.switch }} refuses messages with {{ $labels.reason }}.'
          runbook: 'Bring the absent receiver back, or raise `queueMax` or `storage.size`.'
      - alert: TurnoutBacklogAging
        expr: 'max by (namespace, switch, route) (turnout_route_oldest_age_seconds{route!="@edri"}) > 3600'
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Route {{ $labels.route }} of {{ $labels.namespace }}/{{ $labels.switch }} has a delivery that is over an hour old.'
          runbook: '`turnout queue` shows whether its destination is absent, failing or held.'
      - alert: TurnoutDeadLetters
        expr: 'sum by (namespace, switch, reason) (increase(turnout_dead_letters_total{reason!="POLICY_DENIED"}[15m])) > 0'
        labels: {severity: warning}
        annotations:
          summary: 'Switch {{ $labels.namespace }}/{{ $labels.switch }} has new dead letters with {{ $labels.reason }}.'
          runbook: 'Read the cause with `turnout dlq list`, fix it, then `turnout dlq replay`.'
      - alert: TurnoutTransportDown
        expr: 'min by (namespace, switch, transport) (turnout_transport_up) == 0'
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Transport {{ $labels.transport }} of {{ $labels.namespace }}/{{ $labels.switch }} is not connected.'
          runbook: 'The switch''s log names the cause. Deliveries wait until their TTL.'
      - alert: TurnoutOperatorHasNoLeader
        expr: 'absent(turnout_operator_leader == 1)'
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'No Turnout operator is leading, so changes are not applied.'
          runbook: 'Look at the operator''s pods and log. Switches keep forwarding meanwhile.'
      - alert: TurnoutResourcesNotReady
        expr: 'max by (kind) (turnout_operator_resources{ready="false"}) > 0'
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'A {{ $labels.kind }} has not been Ready for ten minutes.'
          runbook: '`kubectl get turnout -A` shows which, and `kubectl describe` how to fix it.'
      - alert: TurnoutCertificateExpiring
        expr: 'min by (switch_namespace, switch) (turnout_operator_certificate_expiry_timestamp_seconds) - time() < 7 * 86400'
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The certificate of Switch {{ $labels.switch_namespace }}/{{ $labels.switch }} runs out within a week.'
          runbook: 'It should have renewed by itself: the operator''s log says why it did not.'
