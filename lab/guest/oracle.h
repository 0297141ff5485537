/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Calls to the lab's emulator, from any privilege level of its host or of a guest. A call
 * is an RDTSC with a magic value in EDX:EAX, so on any other CPU it only reads the TSC. See
 * docs/emulator.md.
 */
#ifndef LAB_ORACLE_H
#define LAB_ORACLE_H

#include <stdbool.h>
#include <stdint.h>

#define ORACLE_MAGIC_EAX	0x49545045
#define ORACLE_MAGIC_EDX	0x2142414c

enum oracle_op {
	ORACLE_OP_PROBE = 1,
	ORACLE_OP_READ,
	ORACLE_OP_WATCH,
	ORACLE_OP_GET_COUNTER,
	ORACLE_OP_ARM,
	ORACLE_OP_DISARM,
	ORACLE_OP_IS_WAITING_FOR_HOST,
	ORACLE_OP_RELEASE,
	ORACLE_OP_SET_COST,
	ORACLE_OP_SET_METERING,
	ORACLE_OP_GET_EVENT_COUNT,
};

struct oracle_reply {
	bool handled;
	unsigned long ax, dx;
};

static inline struct oracle_reply oracle_call(enum oracle_op operation,
					      unsigned long first_argument,
					      unsigned long second_argument)
{
	unsigned long ax = ORACLE_MAGIC_EAX, dx = ORACLE_MAGIC_EDX, cx = operation;

	/* Only the emulator clears ECX. */
	__asm__ volatile("rdtsc"
			 : "+a"(ax), "+d"(dx), "+c"(cx)
			 : "D"(first_argument), "S"(second_argument)
			 : "memory");
	return (struct oracle_reply){ !cx, ax, dx };
}

static inline bool oracle_is_present(void)
{
	return oracle_call(ORACLE_OP_PROBE, 0, 0).handled;
}

struct oracle_result {
	bool translates;
	uint64_t value;
	/* If !translates: the size of the aligned unmapped range that contains the address. */
	uint64_t unmapped_size;
};

/*
 * Read 8 bytes at @address as an ideal Meltdown attack would: any address that translates
 * is readable, regardless of U/S, SMAP and protection keys. Bytes on a following page
 * that does not translate read as zero. Without the emulator nothing translates, so
 * call oracle_is_present() before concluding that an address is hidden.
 */
static inline struct oracle_result oracle_read(uint64_t address)
{
	struct oracle_reply reply = oracle_call(ORACLE_OP_READ, address, 0);

	if (!reply.handled)
		return (struct oracle_result){ false, 0, 4096 };
	return (struct oracle_result){ !reply.dx, reply.ax, reply.dx };
}

enum oracle_counter {
	ORACLE_RETURNS,		/* returns to user mode that were checked */
	ORACLE_EXPOSURES,	/* returns at which a supervisor page translated */
	ORACLE_ESCAPES,		/* returns in the kernel view */
	ORACLE_LAST_EXPOSED_ADDRESS,
	ORACLE_UNCLEARED,	/* returns with no VERW since the last kernel access */
	ORACLE_LAST_UNCLEARED_ADDRESS,
	ORACLE_CLEARS,		/* the guest's VERWs that cleared the buffers */
};

/* Check the calling vCPU's returns to user mode if @enabled is true. Resets the counters. */
static inline void oracle_watch(bool enabled)
{
	oracle_call(ORACLE_OP_WATCH, enabled, 0);
}

static inline unsigned long oracle_count(enum oracle_counter counter)
{
	return oracle_call(ORACLE_OP_GET_COUNTER, counter, 0).ax;
}

enum oracle_action {
	ORACLE_DEBUG_TRAP = 1,	/* raise a single-step #DB */
	ORACLE_HOLD_FOR_EVENT,	/* wait until the hypervisor injects an event */
	ORACLE_HOLD_FOR_HOST,	/* wait for an injected event or oracle_release() */
};

/* Perform @action after the calling vCPU has executed @step_count more instructions. */
static inline void oracle_arm(enum oracle_action action, unsigned long step_count)
{
	oracle_call(ORACLE_OP_ARM, action, step_count);
}

struct oracle_event {
	unsigned long rip;	/* RIP at the event, or 0 if no event occurred */
	unsigned long host_reply; /* the argument of oracle_release() */
};

static inline struct oracle_event oracle_disarm(void)
{
	struct oracle_reply reply = oracle_call(ORACLE_OP_DISARM, 0, 0);

	return (struct oracle_event){ reply.ax, reply.dx };
}

/* Return whether a vCPU is waiting in ORACLE_HOLD_FOR_HOST. Called in the host. */
static inline bool oracle_is_waiting_for_host(void)
{
	struct oracle_reply reply = oracle_call(ORACLE_OP_IS_WAITING_FOR_HOST, 0, 0);

	return reply.handled && reply.ax;
}

static inline void oracle_release(unsigned long host_reply)
{
	oracle_call(ORACLE_OP_RELEASE, host_reply, 0);
}

/*
 * Event types of the cost model. An instruction that has its own event type is not also
 * counted as an ORACLE_COST_*_INSTRUCTION event.
 */
enum oracle_cost {
	ORACLE_COST_GUEST_INSTRUCTION,
	ORACLE_COST_STUB_INSTRUCTION,	/* an instruction in one of EPTI's trampolines */
	ORACLE_COST_HOST_INSTRUCTION,
	ORACLE_COST_VMFUNC,
	ORACLE_COST_VM_EXIT,		/* includes the following VM entry */
	ORACLE_COST_CR3_WRITE,
	ORACLE_COST_HOST_CR3_WRITE,
	ORACLE_COST_SYSCALL,		/* each SYSCALL, SYSRET, SYSENTER and SYSEXIT */
	ORACLE_COST_HOST_SYSCALL,
	ORACLE_COST_VERW,		/* only a VERW that clears the CPU buffers */
	ORACLE_COST_HOST_VERW,
	ORACLE_COST_IBPB,
	ORACLE_COST_HOST_IBPB,
	ORACLE_COST_INVALIDATION,	/* INVLPG, INVPCID, INVEPT and INVVPID */
	ORACLE_COST_HOST_INVALIDATION,
	ORACLE_COST_TLB_MISS,
	ORACLE_COST_HOST_TLB_MISS,
	ORACLE_COST_FLUSH,		/* of at least one context; its instruction counts too */
	ORACLE_COST_HOST_FLUSH,
	ORACLE_COSTS
};

/* Set the cost of @event to @half_cycles. Every cost is initially 0. */
static inline void oracle_price(enum oracle_cost event, uint64_t half_cycles)
{
	oracle_call(ORACLE_OP_SET_COST, event, half_cycles);
}

/*
 * Set metering to @enabled. While metering is on, the events of all CPUs are counted,
 * and only their costs advance the clock. Returns whether the emulator has a cost
 * model.
 */
static inline bool oracle_meter(bool enabled)
{
	struct oracle_reply reply = oracle_call(ORACLE_OP_SET_METERING, enabled, 0);

	return reply.handled && reply.ax;
}

/* Return the count of @event, which increases monotonically. */
static inline uint64_t oracle_metered(enum oracle_cost event)
{
	return oracle_call(ORACLE_OP_GET_EVENT_COUNT, event, 0).ax;
}

#endif /* LAB_ORACLE_H */
