/* SPDX-License-Identifier: GPL-2.0 */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM kvm_epti

#if !defined(__KVM_EPTI_TRACE_H) || defined(TRACE_HEADER_MULTI_READ)
#define __KVM_EPTI_TRACE_H

#include <linux/tracepoint.h>

TRACE_EVENT(kvm_epti_state,
	TP_PROTO(struct kvm *kvm),
	TP_ARGS(kvm),

	TP_STRUCT__entry(
		__field(u8, state)
		__field(u8, reason)
		__field(u8, tracking)
	),

	TP_fast_assign(
		__entry->state = kvm->stat.epti_state;
		__entry->reason = kvm->stat.epti_reason;
		__entry->tracking = kvm->stat.epti_tracking;
	),

	TP_printk("state %u reason %u tracking %u",
		  __entry->state, __entry->reason, __entry->tracking)
);

DECLARE_EVENT_CLASS(kvm_epti_address_event,
	TP_PROTO(struct kvm_vcpu *vcpu, u64 address),
	TP_ARGS(vcpu, address),

	TP_STRUCT__entry(
		__field(unsigned int, vcpu_id)
		__field(u64, rip)
		__field(u64, address)
	),

	TP_fast_assign(
		__entry->vcpu_id = vcpu->vcpu_id;
		__entry->rip = kvm_rip_read(vcpu);
		__entry->address = address;
	),

	TP_printk("vcpu %u rip 0x%llx address 0x%llx",
		  __entry->vcpu_id, __entry->rip, __entry->address)
);

#define DEFINE_ADDRESS_EVENT(name)					\
DEFINE_EVENT(kvm_epti_address_event, kvm_epti_##name,		\
	TP_PROTO(struct kvm_vcpu *vcpu, u64 address),		\
	TP_ARGS(vcpu, address))

/* The address is the linear address that caused the EPT violation. */
DEFINE_ADDRESS_EVENT(slow_entry);
DEFINE_ADDRESS_EVENT(slow_return);
DEFINE_ADDRESS_EVENT(user_access);
DEFINE_ADDRESS_EVENT(table_write);
DEFINE_ADDRESS_EVENT(exec_grant);
DEFINE_ADDRESS_EVENT(text_read);
/* The address is the new CR3. */
DEFINE_ADDRESS_EVENT(cr3_load);
/* The address is the CR3 with which the vCPU enters the exempt view. */
DEFINE_ADDRESS_EVENT(exempt);
/* The address is that of the guest instruction that the stub replaces. */
DEFINE_ADDRESS_EVENT(leave_stub);
DEFINE_ADDRESS_EVENT(patch);

#endif

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH epti
#undef TRACE_INCLUDE_FILE
#define TRACE_INCLUDE_FILE trace
#include <trace/define_trace.h>
