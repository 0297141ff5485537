// SPDX-License-Identifier: GPL-2.0
#include <stdarg.h>

#include "report.h"

#define CONSOLE_PORT	0x3f8
#define PROXY_PORT	0x2f8
#define LINE_STATUS	5
#define DATA_READY	1
#define DEBUG_EXIT	0xf4

bool is_control_run;
static char arguments[256];
static unsigned long test_count, failure_count;

void set_arguments(const char *command_line)
{
	for (unsigned int i = 0; command_line[i] && i < sizeof(arguments) - 1; i++)
		arguments[i] = command_line[i];
	is_control_run = has_argument("control");
}

bool has_argument(const char *word)
{
	for (const char *text = arguments; *text; text++) {
		int i = 0;

		if (*text != ' ')
			continue;
		while (word[i] && word[i] == text[i + 1])
			i++;
		if (!word[i] && text[i + 1] <= ' ')
			return true;
	}
	return false;
}

static void write_number(uint16_t port, unsigned long value, unsigned int base)
{
	if (value >= base)
		write_number(port, value / base, base);
	write_port(port, "0123456789abcdef"[value % base]);
}

static void write_line(uint16_t port, const char *format, va_list values)
{
	for (; *format; format++) {
		if (*format != '%') {
			write_port(port, *format);
		} else if (*++format == 's') {
			for (const char *text = va_arg(values, char *); *text; text++)
				write_port(port, *text);
		} else {
			write_number(port, va_arg(values, unsigned long),
				     *++format == 'x' ? 16 : 10);
		}
	}
	write_port(port, '\n');
}

void print_line(const char *format, ...)
{
	va_list values;

	va_start(values, format);
	write_line(CONSOLE_PORT, format, values);
	va_end(values);
}

void report(bool passed, const char *format, ...)
{
	va_list values;

	test_count++;
	failure_count += !passed;
	for (const char *text = passed ? "PASS: " : "FAIL: "; *text; text++)
		write_port(CONSOLE_PORT, *text);
	va_start(values, format);
	write_line(CONSOLE_PORT, format, values);
	va_end(values);
}

void report_summary(void)
{
	if (failure_count)
		print_line("SUMMARY: %lu tests, %lu unexpected failures", test_count,
			   failure_count);
	else
		print_line("SUMMARY: %lu tests", test_count);
	for (;;)
		write_port(DEBUG_EXIT, failure_count > 0);
}

void send_request(const char *format, ...)
{
	va_list values;

	va_start(values, format);
	write_line(PROXY_PORT, format, values);
	va_end(values);
}

unsigned long read_response(void)
{
	unsigned long value = 0;

	for (;;) {
		char digit;

		if (!(read_port(PROXY_PORT + LINE_STATUS) & DATA_READY))
			continue;
		digit = read_port(PROXY_PORT);
		if (digit < '0' || digit > '9')
			return value;
		value = value * 10 + digit - '0';
	}
}

unsigned long read_stat(const char *name)
{
	send_request("stat %s", name);
	return read_response();
}

void report_stat(const char *name, unsigned long expected)
{
	unsigned long value = read_stat(name);

	report(value == expected, "%s is %lu (actual %lu)", name, expected, value);
}

void report_exposed_state(enum kvm_epti_reason reason)
{
	report_stat("epti_state", KVM_EPTI_STATE_EXPOSED);
	report_stat("epti_reason", is_control_run ? KVM_EPTI_REASON_POLICY_OFF : reason);
}

void report_kpti_state(void)
{
	report_stat("epti_state",
		    is_control_run ? KVM_EPTI_STATE_EXPOSED : KVM_EPTI_STATE_NOT_NEEDED);
	report_stat("epti_reason",
		    is_control_run ? KVM_EPTI_REASON_POLICY_OFF : KVM_EPTI_REASON_GUEST_KPTI);
}
