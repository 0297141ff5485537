// SPDX-License-Identifier: GPL-2.0
/* Check EPTI's ioctls on a VM with no guest. Prints each expectation that fails. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "../../../kvm/eptI/abi.h"

#define HISTORY_LENGTH	64

#define MSR_ARCH_CAPABILITIES	0x10a
#define RDCL_NO			(1 << 0)
#define MDS_NO			(1 << 5)

#define EXPECT(condition) check_condition(condition, __LINE__, #condition)

static int vm_fd, vcpu_fd, check_count;

static void check_condition(int condition, int line_number, const char *expression)
{
	check_count++;
	if (!condition)
		fprintf(stderr, "line %d: %s\n", line_number, expression);
}

/* Issues the ioctl @request on vm_fd. Returns 0 on success, or else errno. */
static int try_ioctl(unsigned long request, void *argument)
{
	return ioctl(vm_fd, request, argument) ? errno : 0;
}

static int set_config(struct kvm_epti_config config)
{
	return try_ioctl(KVM_SET_EPTI_CONFIG, &config);
}

static int set_policy(__u32 policy)
{
	return set_config((struct kvm_epti_config){ .policy = policy });
}

static int set_policies(__u32 meltdown_policy, __u32 mds_policy)
{
	return set_config((struct kvm_epti_config){
		.flags = KVM_EPTI_CONFIG_MDS, .policy = meltdown_policy, .mds = mds_policy,
	});
}

static int set_eventfd(__u32 flags, int event_fd)
{
	return try_ioctl(KVM_SET_EPTI_EVENTFD, &(struct kvm_epti_eventfd){ flags, event_fd });
}

static struct kvm_epti_status read_status(__u32 flags, __u64 sequence)
{
	struct kvm_epti_status status = { .flags = flags, .sequence = sequence };

	if (try_ioctl(KVM_GET_EPTI_STATUS, &status))
		err(1, "KVM_GET_EPTI_STATUS");
	return status;
}

static struct kvm_epti_status get_status(void)
{
	return read_status(0, 0);
}

static struct kvm_epti_status get_next_status(__u64 sequence)
{
	return read_status(KVM_EPTI_STATUS_NEXT, sequence);
}

static eventfd_t read_signal_count(int event_fd)
{
	eventfd_t signal_count;

	return eventfd_read(event_fd, &signal_count) ? 0 : signal_count;
}

static void check_policies(void)
{
	EXPECT(!set_policy(KVM_EPTI_POLICY_OFF));
	EXPECT(get_status().state == KVM_EPTI_STATE_EXPOSED);
	EXPECT(get_status().reason == KVM_EPTI_REASON_POLICY_OFF);

	for (__u32 policy = KVM_EPTI_POLICY_AUTO; policy <= KVM_EPTI_POLICY_FORCE; policy++) {
		EXPECT(!set_policy(policy));
		EXPECT(get_status().policy == policy);
		EXPECT(get_status().state == KVM_EPTI_STATE_PENDING);
		EXPECT(get_status().reason == KVM_EPTI_REASON_NONE);
	}
}

static int has_mds_status(__u32 policy, __u32 state, __u32 reason)
{
	return get_status().mds_policy == policy && get_status().mds_state == state &&
	       get_status().mds_reason == reason;
}

static void check_mds_policies(int host_flags)
{
	int has_md_clear = host_flags & KVM_EPTI_HOST_MD_CLEAR;
	__u32 expected_state = has_md_clear ? KVM_EPTI_STATE_PENDING : KVM_EPTI_STATE_EXPOSED;
	__u32 expected_reason = has_md_clear ? KVM_EPTI_REASON_NONE :
					       KVM_EPTI_REASON_NO_MICROCODE;
	__u64 sequence = get_status().sequence;

	EXPECT(has_mds_status(KVM_EPTI_MDS_AUTO, expected_state, expected_reason));
	EXPECT(!set_policies(get_status().policy, KVM_EPTI_MDS_OFF));
	EXPECT(has_mds_status(KVM_EPTI_MDS_OFF, KVM_EPTI_STATE_EXPOSED,
			      KVM_EPTI_REASON_POLICY_OFF));
	EXPECT(get_status().sequence == sequence + 1);

	EXPECT(!set_policies(KVM_EPTI_POLICY_OFF, KVM_EPTI_MDS_AUTO));
	EXPECT(has_mds_status(KVM_EPTI_MDS_AUTO, KVM_EPTI_STATE_EXPOSED,
			      KVM_EPTI_REASON_POLICY_OFF));
	EXPECT(!set_policies(KVM_EPTI_POLICY_OFF, KVM_EPTI_MDS_CLEAR));
	EXPECT(has_mds_status(KVM_EPTI_MDS_CLEAR, expected_state, expected_reason));
	EXPECT(get_status().state == KVM_EPTI_STATE_EXPOSED);

	/* Without KVM_EPTI_CONFIG_MDS, the MDS policy is unchanged. */
	EXPECT(!set_policy(KVM_EPTI_POLICY_FORCE));
	EXPECT(has_mds_status(KVM_EPTI_MDS_CLEAR, expected_state, expected_reason));
	EXPECT(get_next_status(sequence).mds_policy == KVM_EPTI_MDS_OFF);
	EXPECT(!set_policies(KVM_EPTI_POLICY_FORCE, KVM_EPTI_MDS_AUTO));
}

static int set_exemptions(__u32 exemptions)
{
	return set_config((struct kvm_epti_config){
		.flags = KVM_EPTI_CONFIG_EXEMPTIONS, .policy = get_status().policy,
		.exemptions = exemptions,
	});
}

static void check_exemptions(void)
{
	__u64 sequence = get_status().sequence;

	EXPECT(get_status().exemptions == KVM_EPTI_EXEMPTIONS_DENY);
	EXPECT(!set_exemptions(KVM_EPTI_EXEMPTIONS_ALLOW));
	EXPECT(get_status().sequence == sequence + 1);
	EXPECT(set_exemptions(KVM_EPTI_EXEMPTIONS_IN_USE) == EINVAL);
	EXPECT(set_config((struct kvm_epti_config){ .exemptions = 1 }) == EINVAL);

	/* Without KVM_EPTI_CONFIG_EXEMPTIONS, the setting is unchanged. */
	EXPECT(!set_policy(KVM_EPTI_POLICY_OFF));
	EXPECT(get_status().exemptions == KVM_EPTI_EXEMPTIONS_ALLOW);
	EXPECT(!set_exemptions(KVM_EPTI_EXEMPTIONS_DENY));
	EXPECT(get_status().exemptions == KVM_EPTI_EXEMPTIONS_DENY);
	EXPECT(!set_policy(KVM_EPTI_POLICY_FORCE));
}

static bool set_arch_capabilities(__u64 value)
{
	union {
		struct kvm_msrs msrs;
		char bytes[sizeof(struct kvm_msrs) + sizeof(struct kvm_msr_entry)];
	} argument = { .msrs.nmsrs = 1 };

	argument.msrs.entries[0] = (struct kvm_msr_entry){ MSR_ARCH_CAPABILITIES, .data = value };
	return ioctl(vcpu_fd, KVM_SET_MSRS, &argument) == 1;
}

/* Offload lasts for the life of the VM. KVM logs each refused value. */
static void check_offload(int host_flags)
{
	bool has_md_clear = host_flags & KVM_EPTI_HOST_MD_CLEAR;

	EXPECT(!set_policies(KVM_EPTI_POLICY_OFF, KVM_EPTI_MDS_OFF));
	EXPECT(!set_arch_capabilities(RDCL_NO));
	EXPECT(!set_policy(KVM_EPTI_POLICY_AUTO));
	EXPECT(!set_arch_capabilities(RDCL_NO | MDS_NO));
	EXPECT(!get_status().offload && get_status().policy == KVM_EPTI_POLICY_AUTO);

	EXPECT(set_arch_capabilities(RDCL_NO));
	EXPECT(set_arch_capabilities(0));
	EXPECT(get_status().offload == KVM_EPTI_OFFLOAD_MELTDOWN);
	EXPECT(set_policy(KVM_EPTI_POLICY_OFF) == EPERM);
	EXPECT(set_policy(KVM_EPTI_POLICY_AUTO) == EPERM);
	EXPECT(get_status().policy == KVM_EPTI_POLICY_REQUIRE);

	EXPECT(!set_policies(KVM_EPTI_POLICY_FORCE, KVM_EPTI_MDS_AUTO));
	EXPECT(set_arch_capabilities(RDCL_NO | MDS_NO) == has_md_clear);
	EXPECT(set_policies(KVM_EPTI_POLICY_FORCE, KVM_EPTI_MDS_OFF) == (has_md_clear ? EPERM : 0));
}

static void check_invalid_arguments(void)
{
	__u64 sequence = get_status().sequence;

	EXPECT(set_policy(KVM_EPTI_POLICY_FORCE + 1) == EINVAL);
	EXPECT(set_policies(KVM_EPTI_POLICY_AUTO, KVM_EPTI_MDS_CLEAR + 1) == EINVAL);
	EXPECT(set_config((struct kvm_epti_config){ .mds = KVM_EPTI_MDS_AUTO }) == EINVAL);
	EXPECT(set_config((struct kvm_epti_config){ .flags = 1U << 31 }) == EINVAL);
	EXPECT(set_config((struct kvm_epti_config){ .reserved[3] = 1 }) == EINVAL);
	EXPECT(try_ioctl(KVM_GET_EPTI_STATUS, &(struct kvm_epti_status){ .flags = 2 }) == EINVAL);
	EXPECT(set_eventfd(1, -1) == EINVAL);
	EXPECT(set_eventfd(0, vm_fd) == EINVAL);
	EXPECT(set_eventfd(0, -2) == EBADF);
	EXPECT(try_ioctl(KVM_SET_EPTI_CONFIG, NULL) == EFAULT);
	EXPECT(try_ioctl(KVM_GET_EPTI_STATUS, NULL) == EFAULT);
	EXPECT(try_ioctl(KVM_SET_EPTI_EVENTFD, NULL) == EFAULT);
	EXPECT(get_status().sequence == sequence);
}

static void check_status_history(void)
{
	int event_fd = eventfd(0, EFD_NONBLOCK);
	__u64 base_sequence = get_status().sequence;

	EXPECT(!set_eventfd(0, event_fd));
	EXPECT(!set_policy(get_status().policy));
	EXPECT(!read_signal_count(event_fd));
	EXPECT(get_next_status(base_sequence).sequence == base_sequence);
	EXPECT(get_next_status(~0ULL).sequence == base_sequence);

	for (int i = 0; i < HISTORY_LENGTH; i++)
		EXPECT(!set_policy(i % 3));
	EXPECT(read_signal_count(event_fd) == HISTORY_LENGTH);
	for (__u32 i = 0; i < HISTORY_LENGTH; i++)
		EXPECT(get_next_status(base_sequence + i).sequence == base_sequence + i + 1 &&
		       get_next_status(base_sequence + i).policy == i % 3);

	EXPECT(!set_eventfd(0, -1));
	EXPECT(!set_policy(KVM_EPTI_POLICY_FORCE));
	EXPECT(!read_signal_count(event_fd));
	EXPECT(get_next_status(base_sequence).sequence == base_sequence + 2);

	/* Destroying the VM must release the eventfd. */
	EXPECT(!set_eventfd(0, event_fd));
}

int main(void)
{
	int kvm_fd = open("/dev/kvm", O_RDWR);
	int host_flags = ioctl(kvm_fd, KVM_CHECK_EXTENSION, KVM_CAP_EPTI);

	vm_fd = ioctl(kvm_fd, KVM_CREATE_VM, 0);
	vcpu_fd = ioctl(vm_fd, KVM_CREATE_VCPU, 0);
	if (vcpu_fd < 0)
		err(1, "creating a VM");

	EXPECT(ioctl(vm_fd, KVM_CHECK_EXTENSION, KVM_CAP_EPTI) == host_flags);
	if (host_flags) {
		check_policies();
		check_mds_policies(host_flags);
		check_exemptions();
		check_invalid_arguments();
		check_status_history();
		check_offload(host_flags);
	} else {
		EXPECT(set_policy(KVM_EPTI_POLICY_REQUIRE) == ENOTTY);
	}
	printf("bits %d\nchecks %d\n", host_flags, check_count);
	return 0;
}
