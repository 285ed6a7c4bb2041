# Alert rules for Prometheus. Name this file under `rule_files`; docs/watching.md has an example.
groups:
  - name: vramq
    rules:
      - alert: VramqFaultyCard
        expr: vramq_gpu_faulty == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.host }}:{{ $labels.gpu }} takes no jobs, since it has a problem. See `vramq gpus`."

      - alert: VramqUnreadableCard
        expr: vramq_host_unreadable_gpus > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.host }} has a card that it cannot read. Run `vramq doctor` there."

      - alert: VramqLostHost
        expr: vramq_host_lost == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.host }} sends no heartbeats, and nobody stopped it. See `vramq workers`."

      # Loading data or writing a checkpoint also leaves a card idle, but rarely for half an hour.
      - alert: VramqIdleBookedCard
        expr: vramq_vram_booked_bytes > 0 and vramq_gpu_busy_ratio < 0.02
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.host }}:{{ $labels.gpu }} has been booked but idle for 30 minutes. `vramq gpus` names the owner."

      # Without this one, the others would go quiet when vramq itself is down.
      - alert: VramqDown
        expr: vramq_up == 0 or vramq_scheduler_up == 0 or absent(vramq_up)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Redis, the scheduler or Flower does not answer. See `vramq status`."
