# Each alert fires on the first set of series, and stays quiet on the second.
rule_files: [alerts.yml]
evaluation_interval: 10m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="veildex"}', values: 0x40}
    alert_rule_test:
      - alertname: VeildexDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: veildex}
            exp_annotations:
              summary: The server does not answer Prometheus.
              runbook: Read the last lines of its log. A start that is refused says why.
  - interval: 1m
    input_series:
      - {series: 'up{job="veildex"}', values: 1x40}
    alert_rule_test: [{alertname: VeildexDown, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'up{job="veildex"}', values: 1x10 stale}
      - {series: 'up{job="other"}', values: 1x40}
    alert_rule_test:
      - alertname: VeildexAbsent
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: veildex}
            exp_annotations:
              summary: Prometheus finds no server to scrape.
              runbook: Its pod is gone or Pending, or the job is not named veildex. Run kubectl describe on the pod.
  - interval: 1m
    input_series: # The pod has been replaced.
      - {series: 'up{job="veildex",instance="a"}', values: 1x10 stale}
      - {series: 'up{job="veildex",instance="b"}', values: _x12 1x28}
    alert_rule_test: [{alertname: VeildexAbsent, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_gallery_calibration_due{gallery="staff"}', values: 1x40}
    alert_rule_test:
      - alertname: VeildexCalibrationDue
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, gallery: staff}
            exp_annotations:
              summary: A gallery has changed too much for its last calibration.
              runbook: Run veildex calibrate again, with --keep-strangers to have it follow growth.
  - interval: 1m
    input_series:
      - {series: 'veildex_gallery_calibration_due{gallery="staff"}', values: 0x40}
    alert_rule_test: [{alertname: VeildexCalibrationDue, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_gallery_damaged{gallery="staff"}', values: 1x40}
    alert_rule_test:
      - alertname: VeildexGalleryDamaged
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, gallery: staff}
            exp_annotations:
              summary: A gallery fails its checksums and is refused.
              runbook: Test the disk. A cluster's member fetches the files again. Otherwise run veildex check, and restore the latest backup into a new folder.
  - interval: 1m
    input_series:
      - {series: 'veildex_gallery_damaged{gallery="staff"}', values: 0x40}
    alert_rule_test: [{alertname: VeildexGalleryDamaged, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_request_duration_seconds_count{instance="a",code="INTERNAL"}', values: 0+1x40}
      - {series: 'veildex_request_duration_seconds_count{instance="a",code="NOT_FOUND"}', values: 0+9x40}
    alert_rule_test:
      - alertname: VeildexErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: Calls fail inside the server.
              runbook: Look for lines of level ERROR in its log, and for disk errors in the kernel's.
  - interval: 1m
    input_series:
      - {series: 'veildex_request_duration_seconds_count{instance="a",code="INTERNAL"}', values: 3x40}
      - {series: 'veildex_request_duration_seconds_count{instance="a",code="NOT_FOUND"}', values: 0+9x40}
    alert_rule_test: [{alertname: VeildexErrors, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_request_duration_seconds_bucket{instance="a",method="Identify",code="OK",le="0.25"}', values: 0+50x40}
      - {series: 'veildex_request_duration_seconds_bucket{instance="a",method="Identify",code="OK",le="1.0"}', values: 0+100x40}
      - {series: 'veildex_request_duration_seconds_bucket{instance="a",method="Identify",code="OK",le="+Inf"}', values: 0+100x40}
    alert_rule_test:
      - alertname: VeildexSlowSearches
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: One single search in a hundred takes over 250 ms.
              runbook: If the search queue is deep, add cores. Otherwise check that the galleries fit in memory.
  - interval: 1m
    input_series:
      - {series: 'veildex_request_duration_seconds_bucket{instance="a",method="Identify",code="OK",le="0.25"}', values: 0+100x40}
      - {series: 'veildex_request_duration_seconds_bucket{instance="a",method="Identify",code="OK",le="1.0"}', values: 0+100x40}
      - {series: 'veildex_request_duration_seconds_bucket{instance="a",method="Identify",code="OK",le="+Inf"}', values: 0+100x40}
    alert_rule_test: [{alertname: VeildexSlowSearches, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_refused_calls_total{reason="overload"}', values: 0+60x40}
    alert_rule_test:
      - alertname: VeildexOverloaded
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, reason: overload}
            exp_annotations:
              summary: Calls are refused for want of capacity.
              runbook: Find the busiest token in the audit log and lower its rate, or add cores.
  - interval: 1m
    input_series:
      - {series: 'veildex_refused_calls_total{reason="overload"}', values: 0+1x40}
    alert_rule_test: [{alertname: VeildexOverloaded, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_refused_calls_total{reason="forbidden"}', values: 0+60x40}
    alert_rule_test:
      - alertname: VeildexAccessRefused
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, reason: forbidden}
            exp_annotations:
              summary: Calls keep coming with a bad token, or beyond its role or rate.
              runbook: Find the peer and token in the audit log. Fix that client, or revoke its token.
  - interval: 1m
    input_series:
      - {series: 'veildex_refused_calls_total{reason="forbidden"}', values: 0+1x40}
    alert_rule_test: [{alertname: VeildexAccessRefused, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_open_streams', values: 500x40}
      - {series: 'veildex_open_streams_limit', values: 512x40}
    alert_rule_test:
      - alertname: VeildexStreamsNearLimit
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Over 80% of the streams allowed are open.
              runbook: Raise --streams-max, or lower --idle-timeout-s.
  - interval: 1m
    input_series:
      - {series: 'veildex_open_streams', values: 200x40}
      - {series: 'veildex_open_streams_limit', values: 512x40}
    alert_rule_test: [{alertname: VeildexStreamsNearLimit, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_commit_duration_seconds_sum', values: 0+50x40}
      - {series: 'veildex_commit_duration_seconds_count', values: 0+50x40}
    alert_rule_test:
      - alertname: VeildexSlowCommits
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A commit takes over half a second on average.
              runbook: Unless a bulk load is running, the disk is slow to sync. Check it, and what shares it. In a cluster, check every member's and etcd's.
  - interval: 1m
    input_series:
      - {series: 'veildex_commit_duration_seconds_sum', values: 0+1x40}
      - {series: 'veildex_commit_duration_seconds_count', values: 0+50x40}
    alert_rule_test: [{alertname: VeildexSlowCommits, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_disk_free_bytes', values: 10x40}
      - {series: 'veildex_disk_size_bytes', values: 100x40}
    alert_rule_test:
      - alertname: VeildexDiskLow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Under 15% of the data folder's disk is free.
              runbook: Move old audit files away, or grow the disk. Compaction and erasure need room.
  - interval: 1m
    input_series:
      - {series: 'veildex_disk_free_bytes', values: 50x40}
      - {series: 'veildex_disk_size_bytes', values: 100x40}
    alert_rule_test: [{alertname: VeildexDiskLow, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_job_duration_seconds_count{kind="erasure",outcome="failed"}', values: 0x20 1x20}
    alert_rule_test:
      - alertname: VeildexJobsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, kind: erasure, outcome: failed}
            exp_annotations:
              summary: Compaction or erasure has failed.
              runbook: The log has the cause, most often a full disk. The job is tried again by itself.
  - interval: 1m
    input_series:
      - {series: 'veildex_job_duration_seconds_count{kind="erasure",outcome="failed"}', values: 1x40}
    alert_rule_test: [{alertname: VeildexJobsFailing, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_erasure_age_seconds', values: 3000+60x40}
      - {series: 'veildex_erasure_deadline_seconds', values: 3600x40}
    alert_rule_test:
      - alertname: VeildexErasureLate
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Deleted data is still on the disk after its deadline.
              runbook: Run veildex purge, which erases it or says what prevents that.
  - interval: 1m
    input_series:
      - {series: 'veildex_erasure_age_seconds', values: 0+60x40}
      - {series: 'veildex_erasure_deadline_seconds', values: 3600x40}
    alert_rule_test: [{alertname: VeildexErasureLate, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_gallery_in_renewal{gallery="staff"}', values: 1x10200}
    alert_rule_test:
      - alertname: VeildexRenewalUnfinished
        eval_time: 169h
        exp_alerts:
          - exp_labels: {severity: warning, gallery: staff}
            exp_annotations:
              summary: A gallery's old key has been live for a week since its renewal began.
              runbook: See who is left with veildex renew --pending, then renew or drop them.
  - interval: 1m
    input_series:
      - {series: 'veildex_gallery_in_renewal{gallery="staff"}', values: 1x9000 0x1200}
    alert_rule_test: [{alertname: VeildexRenewalUnfinished, eval_time: 169h}]
  - interval: 1m
    input_series:
      - {series: 'veildex_audit_failures_total', values: 0+4x40}
    alert_rule_test:
      - alertname: VeildexAuditFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The audit log cannot be written, while calls go on.
              runbook: Free room on its disk. The latest 100,000 lines wait in memory.
  - interval: 1m
    input_series:
      - {series: 'veildex_audit_failures_total', values: 4x40}
    alert_rule_test: [{alertname: VeildexAuditFailing, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_certificate_expiry_timestamp_seconds', values: 864000x40}
    alert_rule_test:
      - alertname: VeildexCertificateExpiring
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The certificate in use expires within two weeks.
              runbook: Replace its files. No restart is needed.
  - interval: 1m
    input_series:
      - {series: 'veildex_certificate_expiry_timestamp_seconds', values: 8640000x40}
    alert_rule_test: [{alertname: VeildexCertificateExpiring, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_certificate_stale', values: 1x40}
    alert_rule_test:
      - alertname: VeildexCertificateStale
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The certificate's files have changed and cannot be used.
              runbook: The log says why. The old certificate serves until they are fixed.
  - interval: 1m
    input_series:
      - {series: 'veildex_certificate_stale', values: 0x40}
    alert_rule_test: [{alertname: VeildexCertificateStale, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_event_loop_cpu_seconds_total', values: 0+50x40}
    alert_rule_test:
      - alertname: VeildexEventLoopBusy
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The one thread that takes every call has little time left.
              runbook: More cores will not help. Send probes in batches or on streams, spread clients over a cluster's members, or split the galleries among servers.
  - interval: 1m
    input_series:
      - {series: 'veildex_event_loop_cpu_seconds_total', values: 0+30x40}
    alert_rule_test: [{alertname: VeildexEventLoopBusy, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_writes_stopped', values: 1x40}
    alert_rule_test:
      - alertname: VeildexWritesStopped
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A failure of the disk has stopped all writes to this server's folder.
              runbook: Read the kernel's log and mend the disk, then restart the server.
  - interval: 1m
    input_series:
      - {series: 'veildex_writes_stopped', values: 0x40}
    alert_rule_test: [{alertname: VeildexWritesStopped, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_cluster_quorum{instance="a",pod="a"}', values: 0x40}
      - {series: 'veildex_cluster_quorum{instance="b",pod="b"}', values: 0x40}
    alert_rule_test:
      - alertname: VeildexNoQuorum
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The cluster has no leader with a majority, and refuses writes.
              runbook: Mend etcd if VeildexEtcdUnusable fires too. Otherwise start the members that are away. Those that run log what they wait for.
  - interval: 1m # One member is cut off.
    input_series:
      - {series: 'veildex_cluster_quorum{instance="a",pod="a"}', values: 1x40}
      - {series: 'veildex_cluster_quorum{instance="b",pod="b"}', values: 0x40}
    alert_rule_test: [{alertname: VeildexNoQuorum, eval_time: 30m}]
  - interval: 1m # An election.
    input_series:
      - {series: 'veildex_cluster_quorum{instance="a",pod="a"}', values: 1x29 0 1x9}
      - {series: 'veildex_cluster_quorum{instance="b",pod="b"}', values: 1x29 0 1x9}
    alert_rule_test: [{alertname: VeildexNoQuorum, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_cluster_members{instance="a",pod="a"}', values: 3x40}
      - {series: 'veildex_cluster_members{instance="b",pod="b"}', values: 3x40}
      - {series: 'veildex_cluster_members_current{instance="a",pod="a"}', values: 2x40}
      - {series: 'veildex_cluster_members_current{instance="b",pod="b"}', values: 2x40}
      - {series: 'veildex_cluster_etcd_up{instance="a",pod="a"}', values: 1x40}
      - {series: 'veildex_cluster_etcd_up{instance="b",pod="b"}', values: 1x40}
    alert_rule_test:
      - alertname: VeildexMemberAway
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A member is not running, or lacks the last write.
              runbook: Run veildex cluster status, which names it. Start it, from an empty folder if its own is lost, or remove it.
  - interval: 1m # A restart, and a member whose view is old.
    input_series:
      - {series: 'veildex_cluster_members{instance="a",pod="a"}', values: 3x40}
      - {series: 'veildex_cluster_members{instance="b",pod="b"}', values: 3x40}
      - {series: 'veildex_cluster_members_current{instance="a",pod="a"}', values: 3x27 2x2 3x9}
      - {series: 'veildex_cluster_members_current{instance="b",pod="b"}', values: 2x40}
      - {series: 'veildex_cluster_etcd_up{instance="a",pod="a"}', values: 1x40}
      - {series: 'veildex_cluster_etcd_up{instance="b",pod="b"}', values: 0x40}
    alert_rule_test: [{alertname: VeildexMemberAway, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_cluster_lag_seconds{instance="a",pod="a"}', values: 0x40}
      - {series: 'veildex_cluster_lag_seconds{instance="b",pod="b"}', values: 0+60x40}
    alert_rule_test:
      - alertname: VeildexMemberLagging
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b, pod: b}
            exp_annotations:
              summary: A member has not been sure for over a minute that it has every write.
              runbook: It refuses calls once --stale-reads-s has passed. Unless it is catching up, check its disk, and its way to the leader and etcd.
  - interval: 1m
    input_series:
      - {series: 'veildex_cluster_lag_seconds{instance="a",pod="a"}', values: 0x40}
      - {series: 'veildex_cluster_lag_seconds{instance="b",pod="b"}', values: 3x40}
    alert_rule_test: [{alertname: VeildexMemberLagging, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_cluster_etcd_up{instance="a",pod="a"}', values: 1x40}
      - {series: 'veildex_cluster_etcd_up{instance="b",pod="b"}', values: 0x40}
    alert_rule_test:
      - alertname: VeildexEtcdUnusable
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b, pod: b}
            exp_annotations:
              summary: A member cannot reach etcd, or etcd does not know its cluster.
              runbook: Its log has the cause. Run etcdctl endpoint health and etcdctl alarm list, and check the certificates.
  - interval: 1m
    input_series:
      - {series: 'veildex_cluster_etcd_up{instance="a",pod="a"}', values: 1x40}
      - {series: 'veildex_cluster_etcd_up{instance="b",pod="b"}', values: 1x29 0 1x9}
    alert_rule_test: [{alertname: VeildexEtcdUnusable, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_cluster_leader_changes_total{instance="a",pod="a"}', values: 0+1x40}
      - {series: 'veildex_cluster_leader_changes_total{instance="b",pod="b"}', values: 0+1x40}
    alert_rule_test:
      - alertname: VeildexLeaderFlapping
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The leader has changed over four times in 15 minutes.
              runbook: Each former leader logs why it ceased to lead. Look for a slow disk under etcd, a starved CPU or a lossy network.
  - interval: 1m # A rolling restart.
    input_series:
      - {series: 'veildex_cluster_leader_changes_total{instance="a",pod="a"}', values: 7x20 8 9 10x17}
      - {series: 'veildex_cluster_leader_changes_total{instance="b",pod="b"}', values: 7x20 0 1 2x17}
    alert_rule_test: [{alertname: VeildexLeaderFlapping, eval_time: 30m}]
  - interval: 1m
    input_series:
      - {series: 'veildex_cluster_erasure_owed_seconds{instance="a",pod="a"}', values: 3000+60x40}
      - {series: 'veildex_cluster_erasure_owed_seconds{instance="b",pod="b"}', values: 3000+60x40}
      - {series: 'veildex_cluster_etcd_up{instance="a",pod="a"}', values: 1x40}
      - {series: 'veildex_cluster_etcd_up{instance="b",pod="b"}', values: 1x40}
      - {series: 'veildex_erasure_deadline_seconds{instance="a",pod="a"}', values: 3600x40}
      - {series: 'veildex_erasure_deadline_seconds{instance="b",pod="b"}', values: 3600x40}
    alert_rule_test:
      - alertname: VeildexErasureMissed
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Deleted data is still on an absent member's disk after its deadline.
              runbook: Run veildex purge, which names the member. Start it, and it erases. Otherwise remove it and destroy its disk.
  - interval: 1m # Within the deadline, and a member whose view is old.
    input_series:
      - {series: 'veildex_cluster_erasure_owed_seconds{instance="a",pod="a"}', values: 0+60x40}
      - {series: 'veildex_cluster_erasure_owed_seconds{instance="b",pod="b"}', values: 3000+60x40}
      - {series: 'veildex_cluster_etcd_up{instance="a",pod="a"}', values: 1x40}
      - {series: 'veildex_cluster_etcd_up{instance="b",pod="b"}', values: 0x40}
      - {series: 'veildex_erasure_deadline_seconds{instance="a",pod="a"}', values: 3600x40}
      - {series: 'veildex_erasure_deadline_seconds{instance="b",pod="b"}', values: 3600x40}
    alert_rule_test: [{alertname: VeildexErasureMissed, eval_time: 30m}]
