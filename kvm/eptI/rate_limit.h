/* SPDX-License-Identifier: GPL-2.0 */
/* A rate limit with bursts, for operations that a guest's processes can cause. */
#ifndef __KVM_EPTI_RATE_LIMIT_H
#define __KVM_EPTI_RATE_LIMIT_H

#include <linux/jiffies.h>
#include <linux/minmax.h>

struct epti_rate {
	u64 interval_ns;
	unsigned int burst;
};

/* Zero is the initial state.  The user serializes accesses. */
struct epti_rate_limit {
	u64 refill_time_ns;	/* from this time on, a whole burst is allowed */
};

static inline u64 epti_get_coarse_time_ns(void)
{
	return get_jiffies_64() * TICK_NSEC;
}

static inline bool epti_rate_allows(const struct epti_rate_limit *limit, struct epti_rate rate)
{
	return limit->refill_time_ns <=
	       epti_get_coarse_time_ns() + (rate.burst - 1) * rate.interval_ns;
}

/* Count one operation, even if it exceeds the limit. */
static inline void epti_charge_rate(struct epti_rate_limit *limit, struct epti_rate rate)
{
	limit->refill_time_ns = max(limit->refill_time_ns, epti_get_coarse_time_ns()) +
				rate.interval_ns;
}

#endif
