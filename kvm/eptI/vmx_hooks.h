/* SPDX-License-Identifier: GPL-2.0 */
/* The hooks that KVM's VMX code calls. */
#ifndef __KVM_EPTI_VMX_HOOKS_H
#define __KVM_EPTI_VMX_HOOKS_H

#include "views.h"

#ifdef CONFIG_KVM_INTEL_EPTI
int epti_vm_init(struct kvm *kvm);
void epti_vm_destroy(struct kvm *kvm);
int epti_vcpu_create(struct kvm_vcpu *vcpu);
void epti_vcpu_free(struct kvm_vcpu *vcpu);
int epti_enforce_offload(struct kvm_vcpu *vcpu, struct msr_data *msr);
#else
static inline int epti_vm_init(struct kvm *kvm) { return 0; }
static inline void epti_vm_destroy(struct kvm *kvm) {}
static inline int epti_vcpu_create(struct kvm_vcpu *vcpu) { return 0; }
static inline void epti_vcpu_free(struct kvm_vcpu *vcpu) {}
static inline int epti_enforce_offload(struct kvm_vcpu *vcpu, struct msr_data *msr) { return 0; }
#endif

int epti_get_host_features(void);
int epti_vm_ioctl(struct kvm *kvm, unsigned int ioctl, void __user *argp);
int epti_predict_state(struct kvm_vcpu *vcpu, void __user *argp);

/* Call only if epti_enabled(). */
int epti_prepare_entry(struct kvm_vcpu *vcpu);
void epti_write_begin(struct kvm_vcpu *vcpu, gpa_t gpa, const void *data, int bytes);
void epti_write_end(struct kvm_vcpu *vcpu, gpa_t gpa);
void epti_record_msr_write(struct kvm_vcpu *vcpu, struct msr_data *msr);
bool epti_intercepts_fetch_faults(struct kvm_vcpu *vcpu);
void epti_load_lstar(struct kvm_vcpu *vcpu);
u64 epti_get_guest_sysenter_eip(struct kvm_vcpu *vcpu, u64 vmcs_value);

/* Call only if epti_root_is_view().  The handlers set @r if they return true. */
void epti_fill_eptp_list(struct kvm_vcpu *vcpu);
void epti_flush_spare_roots(struct kvm_vcpu *vcpu);
void epti_finish_entry(struct kvm_vcpu *vcpu);
void epti_record_exit(struct kvm_vcpu *vcpu);
bool epti_handle_exit(struct kvm_vcpu *vcpu, int *r);
bool epti_handle_violation(struct kvm_vcpu *vcpu, gpa_t gpa, unsigned long qualification, int *r);

#endif
