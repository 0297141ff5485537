/* SPDX-License-Identifier: GPL-2.0 */
/* A VM with one vCPU that runs guest.S. Each function exits the program on an error. */
#ifndef VM_H
#define VM_H

#include <stdint.h>

#include "../../kvm/eptI/abi.h"

#define PAGE_SIZE		0x1000ULL
#define HUGE_PAGE_SIZE		0x200000ULL

/*
 * The guest's page tables and data have a huge page of their own, because KVM splits a huge
 * page that contains code. It starts with two equal PML4s.
 */
#define FIRST_PML4_ADDRESS	HUGE_PAGE_SIZE
#define SECOND_PML4_ADDRESS	(FIRST_PML4_ADDRESS + PAGE_SIZE)

struct vm {
	int vcpu_fd;
	const struct kvm_run *run;
};

struct loop {
	const char *name;
	/* The address of a loop in guest.S */
	const char *code;
	unsigned int iteration_count;
	/* The number of measured instructions in an iteration */
	unsigned int operation_count;
	uint64_t operands[2];
};

/* Creates a VM with @policy, which stock KVM ignores. The policy force enables VMFUNC. */
struct vm create_vm(int kvm_fd, enum kvm_epti_policy policy);
int get_tsc_khz(const struct vm *vm);

/* Returns the TSC ticks of the fastest batch of @loop. */
uint64_t run_loop(const struct vm *vm, const struct loop *loop);

#endif /* VM_H */
