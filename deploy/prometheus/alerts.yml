groups:
  - name: veildex
    rules:
      - alert: VeildexDown
        expr: up{job="veildex"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The server does not answer Prometheus.
          runbook: Read the last lines of its log. A start that is refused says why.
      - alert: VeildexAbsent
        expr: absent(up{job="veildex"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus finds no server to scrape.
          runbook: Its pod is gone or Pending, or the job is not named veildex. Run kubectl describe on the pod.
      - alert: VeildexGalleryDamaged
        expr: veildex_gallery_damaged > 0
        labels: {severity: critical}
        annotations:
          summary: A gallery fails its checksums and is refused.
          runbook: Test the disk. A cluster's member fetches the files again. Otherwise run veildex check, and restore the latest backup into a new folder.
      - alert: VeildexErrors
        expr: >-
          sum by (instance) (rate(veildex_request_duration_seconds_count{code=~"INTERNAL|DATA_LOSS"}[5m])
          or 0 * rate(veildex_request_duration_seconds_count[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Calls fail inside the server.
          runbook: Look for lines of level ERROR in its log, and for disk errors in the kernel's.
      - alert: VeildexSlowSearches
        expr: >-
          histogram_quantile(0.99,
          sum by (instance, le) (rate(veildex_request_duration_seconds_bucket{method=~"Identify|Search|Verify",code="OK"}[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One single search in a hundred takes over 250 ms.
          runbook: If the search queue is deep, add cores. Otherwise check that the galleries fit in memory.
      - alert: VeildexOverloaded
        expr: rate(veildex_refused_calls_total{reason="overload"}[5m]) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Calls are refused for want of capacity.
          runbook: Find the busiest token in the audit log and lower its rate, or add cores.
      - alert: VeildexEventLoopBusy
        expr: rate(veildex_event_loop_cpu_seconds_total[5m]) > 0.7
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The one thread that takes every call has little time left.
          runbook: More cores will not help. Send probes in batches or on streams, spread clients over a cluster's members, or split the galleries among servers.
      - alert: VeildexWritesStopped
        expr: veildex_writes_stopped > 0
        labels: {severity: critical}
        annotations:
          summary: A failure of the disk has stopped all writes to this server's folder.
          runbook: Read the kernel's log and mend the disk, then restart the server.
      - alert: VeildexAccessRefused
        expr: rate(veildex_refused_calls_total{reason=~"unauthenticated|forbidden|rate_limit"}[5m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Calls keep coming with a bad token, or beyond its role or rate.
          runbook: Find the peer and token in the audit log. Fix that client, or revoke its token.
      - alert: VeildexStreamsNearLimit
        expr: veildex_open_streams / veildex_open_streams_limit > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 80% of the streams allowed are open.
          runbook: Raise --streams-max, or lower --idle-timeout-s.
      - alert: VeildexSlowCommits
        expr: >-
          rate(veildex_commit_duration_seconds_sum[5m]) / rate(veildex_commit_duration_seconds_count[5m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A commit takes over half a second on average.
          runbook: Unless a bulk load is running, the disk is slow to sync. Check it, and what shares it. In a cluster, check every member's and etcd's.
      - alert: VeildexDiskLow
        expr: veildex_disk_free_bytes / veildex_disk_size_bytes < 0.15
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Under 15% of the data folder's disk is free.
          runbook: Move old audit files away, or grow the disk. Compaction and erasure need room.
      - alert: VeildexJobsFailing
        expr: increase(veildex_job_duration_seconds_count{outcome="failed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Compaction or erasure has failed.
          runbook: The log has the cause, most often a full disk. The job is tried again by itself.
      - alert: VeildexErasureLate
        expr: veildex_erasure_age_seconds / veildex_erasure_deadline_seconds > 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Deleted data is still on the disk after its deadline.
          runbook: Run veildex purge, which erases it or says what prevents that.
      - alert: VeildexRenewalUnfinished
        expr: veildex_gallery_in_renewal > 0
        for: 7d
        labels: {severity: warning}
        annotations:
          summary: A gallery's old key has been live for a week since its renewal began.
          runbook: See who is left with veildex renew --pending, then renew or drop them.
      - alert: VeildexCalibrationDue
        expr: veildex_gallery_calibration_due > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A gallery has changed too much for its last calibration.
          runbook: Run veildex calibrate again, with --keep-strangers to have it follow growth.
      - alert: VeildexAuditFailing
        expr: increase(veildex_audit_failures_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The audit log cannot be written, while calls go on.
          runbook: Free room on its disk. The latest 100,000 lines wait in memory.
      - alert: VeildexCertificateExpiring
        expr: (veildex_certificate_expiry_timestamp_seconds - time()) / 86400 < 14
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The certificate in use expires within two weeks.
          runbook: Replace its files. No restart is needed.
      - alert: VeildexCertificateStale
        expr: veildex_certificate_stale > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The certificate's files have changed and cannot be used.
          runbook: The log says why. The old certificate serves until they are fixed.
  # A single server has none of these series. What holds for the whole cluster fires once, so the members of
  # two clusters must differ in another label than instance and pod, as they do under a ServiceMonitor.
  # A member that is cut off from etcd reports what it last saw: the factor etcd_up leaves it out.
  - name: veildex-cluster
    rules:
      - alert: VeildexNoQuorum
        expr: max without (instance, pod) (veildex_cluster_quorum) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The cluster has no leader with a majority, and refuses writes.
          runbook: Mend etcd if VeildexEtcdUnusable fires too. Otherwise start the members that are away. Those that run log what they wait for.
      - alert: VeildexMemberAway
        expr: >-
          max without (instance, pod)
          ((veildex_cluster_members - veildex_cluster_members_current) * veildex_cluster_etcd_up) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A member is not running, or lacks the last write.
          runbook: Run veildex cluster status, which names it. Start it, from an empty folder if its own is lost, or remove it.
      - alert: VeildexMemberLagging
        expr: veildex_cluster_lag_seconds > 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A member has not been sure for over a minute that it has every write.
          runbook: It refuses calls once --stale-reads-s has passed. Unless it is catching up, check its disk, and its way to the leader and etcd.
      - alert: VeildexEtcdUnusable
        expr: veildex_cluster_etcd_up == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A member cannot reach etcd, or etcd does not know its cluster.
          runbook: Its log has the cause. Run etcdctl endpoint health and etcdctl alarm list, and check the certificates.
      - alert: VeildexLeaderFlapping
        expr: max without (instance, pod) (increase(veildex_cluster_leader_changes_total[15m])) > 4
        labels: {severity: warning}
        annotations:
          summary: The leader has changed over four times in 15 minutes.
          runbook: Each former leader logs why it ceased to lead. Look for a slow disk under etcd, a starved CPU or a lossy network.
      - alert: VeildexErasureMissed
        expr: >-
          max without (instance, pod)
          (veildex_cluster_erasure_owed_seconds * veildex_cluster_etcd_up / veildex_erasure_deadline_seconds) > 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Deleted data is still on an absent member's disk after its deadline.
          runbook: Run veildex purge, which names the member. Start it, and it erases. Otherwise remove it and destroy its disk.
