/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of libepti-survey.so.  src/epti/survey/library.py has the same definitions. */
#ifndef EPTI_SURVEY_H
#define EPTI_SURVEY_H

#include <linux/types.h>

#define EPTI_SURVEY_VERSION	1

#define EPTI_SURVEY_EXPORT	__attribute__((visibility("default")))

/* One vCPU, as QEMU's "info registers" shows it. */
struct epti_survey_registers {
	u64 cr0, cr3, cr4, efer, cpl, smm;
	/* If this is 0, @ldt_base and @tss_base lack bits 63:32, even in long mode. */
	u64 is_64bit_code;
	u64 idt_base, idt_limit, gdt_base, gdt_limit;
	u64 ldt_selector, ldt_base, ldt_limit, ldt_flags;
	u64 tss_selector, tss_base;
};

/* An enum kvm_epti_state and an enum kvm_epti_reason. */
struct epti_survey_finding {
	u32 state, reason;
};

struct epti_survey_verdict {
	struct epti_survey_finding meltdown, mds;
};

enum epti_survey_result {
	EPTI_SURVEY_PREDICTED,
	EPTI_SURVEY_NO_OS,		/* the vCPU runs firmware, or is offline */
	EPTI_SURVEY_UNMAPPED,		/* the page tables lack the GDT, as after their release */
	EPTI_SURVEY_NEEDS_PROCESS,	/* the verdict needs another sample in user mode */
	EPTI_SURVEY_NO_SYSCALL_HANDLER,	/* the verdict depends on LSTAR */
};

/* Copies frame @gfn to @page.  Returns false if the frame is not RAM. */
typedef bool epti_survey_read_page_t(u64 gfn, void *page);

EPTI_SURVEY_EXPORT int epti_survey_get_version(void);
EPTI_SURVEY_EXPORT int epti_survey_predict(u32 host_features, u32 meltdown_policy,
					   const struct epti_survey_registers *registers,
					   epti_survey_read_page_t *read_page,
					   struct epti_survey_verdict *verdict);

#endif
