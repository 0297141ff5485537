# Prometheus alert rules for EPTI. See docs/metrics.md.
#
# The scrape job must be named "epti". A migrating domain can be on two instances, so its series are
# joined on both `instance` and `uuid`.
#
# Each rule reads the results of the preceding rules, and some rules read their own previous result.
# All rules are therefore in one group, which must be evaluated at least every 4 minutes.
#
#   epti:cause          a condition in the latest scrape, with the label alertname
#   epti:alert:expiry   that condition, retained while it cannot be observed
#   the alerts          select their series of epti:alert:expiry
#
# The value of each *:expiry series is the Unix time at which it expires unless it is renewed.

groups:
  - name: epti
    rules:
      # --- Guests that require protection ---

      # The source of the mode `require` can be a rule on the guest's previous host. The requirement
      # is revoked only by a host that has EPTI's modules and can read the policy, or by a change
      # of the guest's mode.
      - record: epti:domain:not_required
        expr: |
          epti_domain_required == 0
          unless on (instance, uuid) (
            epti_domain_reason{hazard="meltdown", reason=~"no-modules|cpu-not-affected"}
            or epti_domain_state{hazard="meltdown", state="unknown"} == 1
            or epti_domain_reason{hazard="dma", reason="unreadable"}
            or on (instance, uuid) epti_domain_policy_unknown == 1
            or on (instance, uuid) epti_domain_policy_invalid == 1
          )
          or
          epti_domain_required == 0
          and on (instance, uuid) epti_domain_policy{setting="meltdown"}
          and on (instance, uuid) count by (instance, uuid) (
            group by (instance, uuid, asked) (
              last_over_time(epti_domain_policy{setting="meltdown", source!="kvm_intel.epti"}[10m])
            )
          ) > 1

      # The 7d range covers an outage of Prometheus. A range selector ignores staleness markers, so
      # the value 0 marks a revocation.
      - record: epti:required:previous_expiry
        expr: last_over_time(epti:required:expiry[7d]) > time()

      # The series of a guest that runs on no host expires after 90 days.
      - record: epti:required:expiry
        expr: |
          group by (uuid) (epti_domain_required == 1) * (time() + 90 * 86400)
          or (epti:required:previous_expiry and on (uuid) epti:domain:not_required) * 0
          or (epti:required:previous_expiry and on (uuid) epti_domain_info) * 0 + time() + 90 * 86400
          or epti:required:previous_expiry

      # --- Hosts that should have EPTI's modules ---

      - record: epti:modules_expected:previous_expiry
        expr: last_over_time(epti:modules_expected:expiry[7d]) > time()

      # The modules are expected on a host once they are loaded, or are activated but cannot load.
      # `epti host rollback` clears this state.
      - record: epti:modules_expected:expiry
        expr: |
          group by (instance) (epti_host_fact{fact="rolled_back"} == 1) * 0
          or group by (instance) (
            epti_host_fact{fact="modules"} == 1
            or epti_host_fact{fact="activated"} == 1
              and on (instance) epti_host_next_boot{state="unsafe"} == 1
            or up{job="epti"} and on (instance) epti:modules_expected:previous_expiry
          ) * (time() + 90 * 86400)
          or epti:modules_expected:previous_expiry

      # --- Alert conditions ---

      - record: epti:cause
        labels: {alertname: EptiRequiredButUnprotected}
        expr: |
          epti_domain_state{hazard="meltdown", state="exposed"} == 1
          and on (uuid) epti:required:expiry > time()
          unless on (instance, uuid) epti:domain:not_required

      - record: epti:cause
        labels: {alertname: EptiDomainBlocked}
        expr: epti_domain_state{hazard="meltdown", state="blocked"} == 1

      # On a CPU with MDS and without Meltdown, only the MDS verdict can be pending.
      - record: epti:cause
        labels: {alertname: EptiStuckPending}
        expr: |
          (
            epti_domain_state{hazard="meltdown", state="pending"} == 1
            or on (instance, uuid) epti_domain_state{hazard="mds", state="pending"} == 1
          )
          unless on (instance, uuid) (
            epti_domain_paused == 1
            unless on (uuid) ALERTS{alertname="EptiStuckPending", alertstate="firing"}
          )

      # A guest with trampolines can still have a high rate of trap-path transitions.
      - record: epti:cause
        labels: {alertname: EptiSustainedSlowPath}
        expr: |
          group without (hazard, state) (
            epti_domain_state{hazard=~"meltdown|mds", state="protected-slow"} == 1
            or
            rate(epti_domain_slow_entries_total[5m]) + rate(epti_domain_slow_returns_total[5m]) > 1000
          )

      - record: epti:cause
        labels: {alertname: EptiPolicyDrift}
        expr: epti_domain_drift

      - record: epti:cause
        labels: {alertname: EptiPolicyInvalid}
        expr: epti_domain_policy_invalid == 1

      # Exclude the paused destination of a migration if the source has a verdict.
      - record: epti:cause
        labels: {alertname: EptiDomainUnreadable}
        expr: |
          epti_domain_state{hazard="meltdown", state="unknown"} == 1
          unless on (instance, uuid) (
            epti_domain_reason{hazard="meltdown", reason="not-kvm"}
            unless on (uuid) epti:required:expiry > time()
          )
          unless on (instance, uuid) (
            epti_domain_info
            and on (uuid) epti_domain_state{hazard="meltdown", state="unknown"} == 0
            unless on (instance, uuid) epti_domain_paused == 0
          )

      - record: epti:cause
        labels: {alertname: EptiMetricsMissing}
        expr: up{job="epti"} == 0 or epti_up == 0

      - record: epti:cause
        labels: {alertname: EptiModulesLost}
        expr: |
          group without (fact) (epti_host_fact{fact="modules"} == 0)
          and on (instance) epti:modules_expected:expiry > time()
          unless on (instance) epti_host_fact{fact="meltdown"} == 0

      - record: epti:cause
        labels: {alertname: EptiHostNotReady}
        expr: |
          epti_host_readiness{state="not-ready"} == 1
          and on (instance) (
            epti_host_fact{fact="modules"} == 1 or epti:modules_expected:expiry > time()
          )
          unless on (instance) (
            epti:cause{alertname="EptiModulesLost"}
            unless on (instance) ALERTS{alertname="EptiHostNotReady", alertstate="firing"}
          )

      # Exclude a host that is intended to run stock KVM, unless no KVM module would load.
      - record: epti:cause
        labels: {alertname: EptiUnsafeNextBoot}
        expr: |
          epti_host_next_boot{state="unsafe"} == 1
          and on (instance) (
            epti_host_fact{fact="modules"} == 1
            or epti:modules_expected:expiry > time()
            or epti_host_next_boot_lack{impact="refuses"}
          )

      # --- Alert retention ---

      # After a restart of Prometheus, a domain can have a stale info series. topk selects the
      # newest series.
      - record: epti:cause:named
        expr: |
          epti:cause{uuid!=""} * on (instance, uuid) group_left (name)
            topk by (instance, uuid) (1, timestamp(epti_domain_info))
          or epti:cause{uuid=""}

      - record: epti:cause:not_yet_firing
        expr: epti:cause:named unless ignoring (alertstate, severity) ALERTS{alertstate="firing"}

      # An alert's expiry time is renewed in these cases, listed in the order of the operands:
      #   1. while its cause is observed;
      #   2. after the labels of its cause change, until the alert with the new labels fires;
      #   3. while its host is unreachable, unless another host has a verdict for the guest;
      #   4. while the guest's verdict or policy cannot be read;
      #   5. while the host's state cannot be read.
      # A firing alert then persists for 5 minutes, which covers a guest restart or a counter reset.
      - record: epti:alert:expiry
        expr: |
          (
            epti:cause:named

            or epti:alert:expiry{uuid!=""} and on (alertname, uuid, setting) epti:cause:not_yet_firing
            or epti:alert:expiry{uuid=""} and on (alertname, instance) epti:cause:not_yet_firing

            or epti:alert:expiry
              and on (instance) epti:cause{alertname="EptiMetricsMissing"}
              unless on (uuid) epti_domain_state{hazard="meltdown", state="unknown"} == 0
            or epti:alert:expiry and on () absent(up{job="epti"})

            or epti:alert:expiry{alertname!~"EptiPolicyInvalid|EptiDomainUnreadable"}
              and on (uuid) epti_domain_state{hazard="meltdown", state="unknown"} == 1
              unless on (uuid) epti_domain_reason{hazard="meltdown", reason="not-kvm"}
            or epti:alert:expiry{alertname=~"EptiPolicyDrift|EptiPolicyInvalid"}
              and on (uuid) epti_domain_reason{hazard="dma", reason="unreadable"}
            or epti:alert:expiry{alertname="EptiPolicyDrift"}
              and on (uuid) (epti_domain_policy_unknown == 1 or epti_domain_policy_invalid == 1)

            or epti:alert:expiry{alertname="EptiModulesLost"}
              and on (instance) up{job="epti"}
              unless on (instance) epti_host_fact{fact="modules"}
            or epti:alert:expiry{alertname="EptiHostNotReady"}
              and on (instance) epti_host_readiness{state="unknown"} == 1
            or epti:alert:expiry{alertname="EptiUnsafeNextBoot"}
              and on (instance) epti_host_next_boot_lack{code="unknown-kernel"}
          ) * 0 + time() + 300
          or
          epti:alert:expiry > time() and ignoring (alertstate, severity) ALERTS{alertstate="firing"}

      # --- Alerts on guests ---

      - alert: EptiRequiredButUnprotected
        expr: epti:alert:expiry{alertname="EptiRequiredButUnprotected"}
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.name }} requires protection from Meltdown, and is exposed"
          description: "Run `epti status {{ $labels.uuid }}` on {{ $labels.instance }}."

      - alert: EptiDomainBlocked
        expr: epti:alert:expiry{alertname="EptiDomainBlocked"}
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.name }} is paused, because its protection cannot be provided"
          description: "Run `epti status {{ $labels.uuid }}` on {{ $labels.instance }}."

      - alert: EptiStuckPending
        expr: epti:alert:expiry{alertname="EptiStuckPending"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.name }} has been pending for 10 minutes"
          description: "It may be hung during boot, or run user code for which KVM has no verdict. Run `epti status {{ $labels.uuid }}` on {{ $labels.instance }}."

      - alert: EptiSustainedSlowPath
        expr: epti:alert:expiry{alertname="EptiSustainedSlowPath"}
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.name }} has been on the slow path for 15 minutes"
          description: "It is protected, but slow. Run `epti top {{ $labels.uuid }}` on {{ $labels.instance }}."

      - alert: EptiPolicyDrift
        expr: epti:alert:expiry{alertname="EptiPolicyDrift"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.setting }} policy of {{ $labels.name }} is not in effect"
          description: "The cause is {{ $labels.cause }}. Run `epti status {{ $labels.uuid }}` on {{ $labels.instance }}."

      - alert: EptiPolicyInvalid
        expr: epti:alert:expiry{alertname="EptiPolicyInvalid"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The policy of {{ $labels.name }} is invalid, so it will not start again"
          description: "Run `epti status {{ $labels.uuid }}` on {{ $labels.instance }}."

      - alert: EptiDomainUnreadable
        expr: epti:alert:expiry{alertname="EptiDomainUnreadable"}
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.name }} has had no verdict for 15 minutes"
          description: "It may be exposed. Run `epti status {{ $labels.uuid }}` on {{ $labels.instance }}."

      # --- Alerts on hosts ---

      - alert: EptiMetricsMissing
        expr: epti:alert:expiry{alertname="EptiMetricsMissing"}
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "No EPTI metrics are available for {{ $labels.instance }}"
          description: "The exporter or libvirt does not respond. Run `systemctl status epti-metrics` on the host."

      - alert: EptiNoHosts
        expr: absent(up{job="epti"})
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Prometheus scrapes no host for EPTI"
          description: "Add a scrape job with the name epti."

      - alert: EptiModulesLost
        expr: epti:alert:expiry{alertname="EptiModulesLost"}
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} runs without EPTI's modules, and protects no guest"
          description: "Run `epti check --next-boot` on the host. If stock KVM is intended, run `epti host rollback`."

      - alert: EptiHostNotReady
        expr: epti:alert:expiry{alertname="EptiHostNotReady"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} would expose or refuse a new guest"
          description: "Run `epti check` on the host."

      # The `for` duration of 15 minutes allows a DKMS build to finish.
      - alert: EptiUnsafeNextBoot
        expr: epti:alert:expiry{alertname="EptiUnsafeNextBoot"}
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "After a reboot, {{ $labels.instance }} would not protect its guests"
          description: "Run `epti check --next-boot` on the host."
