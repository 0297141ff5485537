/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of unwind.c. */
#ifndef __KVM_EPTI_UNWIND_H
#define __KVM_EPTI_UNWIND_H

#include "epti.h"

static inline bool epti_was_in_exit_stub(struct epti_vcpu *epti)
{
	return epti->unwind.stub.kind == EPTI_STUB_SYSRET ||
	       epti->unwind.stub.kind == EPTI_STUB_IRET ||
	       epti->unwind.stub.kind == EPTI_STUB_CLEARING;
}

static inline void epti_clear_stub_record(struct epti_vcpu *epti)
{
	epti->unwind.stub.kind = EPTI_STUB_NONE;
	epti->unwind.trap = EPTI_TRAP_NONE;
}

void epti_record_stub(struct kvm_vcpu *vcpu);
void epti_leave_stub(struct kvm_vcpu *vcpu);

#endif
