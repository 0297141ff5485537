// SPDX-License-Identifier: GPL-2.0
/*
 * epti-calibrate times the loops of guest.S in VMs of its own, for `epti bench calibrate`.
 * It prints JSON: the TSC's frequency and, for each round, each loop's TSC ticks per operation.
 */
#include <err.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/ioctl.h>

#include "guest.h"
#include "vm.h"

#define ARRAY_SIZE(array)	(sizeof(array) / sizeof((array)[0]))

#define ROUND_COUNT		21
/* A batch takes well under a millisecond, so that most batches have no timer interrupt. */
#define ITERATION_COUNT		64

#define CR3_NO_FLUSH		(1ULL << 63)
/* A write causes a VM exit, and KVM only stores the value. */
#define MSR_IA32_MCG_STATUS	0x17a

/* Fewer pages than any first-level TLB holds */
#define CACHED_PAGE_COUNT	16
#define PAGE_OFFSET_MASK(count)	(((count) - 1) * PAGE_SIZE)

static const struct loop loops[] = {
	{ "empty", empty_loop, ITERATION_COUNT, 2, {} },
	{ "add", add_loop, ITERATION_COUNT, CHAIN_LENGTH, {} },
	{ "multiply", multiply_loop, ITERATION_COUNT, CHAIN_LENGTH, {} },
	{ "instruction", mixed_loop, ITERATION_COUNT, MIXED_LOOP_LENGTH, {} },
	/* As KPTI does, alternate between two PML4s with different PCIDs. */
	{ "cr3_write", cr3_loop, ITERATION_COUNT, 2,
	  { CR3_NO_FLUSH | SECOND_PML4_ADDRESS | 1, CR3_NO_FLUSH | FIRST_PML4_ADDRESS } },
	{ "syscall", syscall_loop, ITERATION_COUNT, 2, {} },
	{ "verw", verw_loop, ITERATION_COUNT, 2, {} },
	{ "invalidation", invlpg_loop, ITERATION_COUNT, 2,
	  { ALIAS_ADDRESS, ALIAS_ADDRESS + PAGE_SIZE } },
	{ "vm_exit", wrmsr_loop, ITERATION_COUNT, 2, { MSR_IA32_MCG_STATUS, MSR_IA32_MCG_STATUS } },
	{ "tlb_hit", load_loop, ALIAS_PAGE_COUNT, 1, { PAGE_OFFSET_MASK(CACHED_PAGE_COUNT) } },
	{ "tlb_miss", load_loop, ALIAS_PAGE_COUNT, 1, { PAGE_OFFSET_MASK(ALIAS_PAGE_COUNT) } },
};

/* The operands are the indexes of the user view and the kernel view. */
static const struct loop view_switch_loop = { "vmfunc", vmfunc_loop, ITERATION_COUNT, 2, { 1, 0 } };

static void print_loop_ticks(const char *prefix, const struct vm *vm, const struct loop *loop)
{
	double batch_ticks = run_loop(vm, loop);

	printf("%s\"%s\": %.4f", prefix, loop->name,
	       batch_ticks / loop->iteration_count / loop->operation_count);
}

int main(int argc, char **argv)
{
	struct vm plain_vm, protected_vm = {};
	int kvm_fd, host_features;
	bool has_views;

	if (argc > 1)
		errx(1, "this program takes no arguments; run `epti bench calibrate`");

	kvm_fd = open("/dev/kvm", O_RDWR);
	if (kvm_fd < 0)
		err(1, "cannot open /dev/kvm, which needs root or the group kvm");

	host_features = ioctl(kvm_fd, KVM_CHECK_EXTENSION, KVM_CAP_EPTI);
	has_views = host_features > 0 && (host_features & KVM_EPTI_HOST_SUPPORTED);

	/* Only VMFUNC runs under EPTI, which would trap CR3 writes and add work to each exit. */
	plain_vm = create_vm(kvm_fd, KVM_EPTI_POLICY_OFF);
	if (has_views)
		protected_vm = create_vm(kvm_fd, KVM_EPTI_POLICY_FORCE);

	printf("{\"tsc_khz\": %d, \"rounds\": [", get_tsc_khz(&plain_vm));
	for (int round_index = 0; round_index < ROUND_COUNT; round_index++) {
		printf("%s\n", round_index ? "}," : "");
		for (unsigned int index = 0; index < ARRAY_SIZE(loops); index++)
			print_loop_ticks(index ? ", " : "{", &plain_vm, &loops[index]);
		if (has_views)
			print_loop_ticks(", ", &protected_vm, &view_switch_loop);
	}
	printf("}\n]}\n");
	if (fflush(stdout))
		err(1, "cannot write the results");
	return 0;
}
