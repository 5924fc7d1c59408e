# shellcheck shell=bash
# shellcheck disable=SC2034  # the variables are for the scripts that source this one
# Sourced by asan and tsan. Sanitizers write their reports to files, so that a finding fails the
# stage even in a process whose output and exit status nobody looks at.

# shellcheck source=tests/setup.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../tests/setup.sh"

# Older sanitizers crash where the kernel randomises addresses as widely as recent ones do.
if [[ -z ${TEST_FIXED_ADDRESSES-} ]] && setarch -R true 2>/dev/null; then
    TEST_FIXED_ADDRESSES=1 exec setarch -R bash "$0" "$@"
fi

reports=$build/reports/${0##*/}
rm -rf "$reports"
mkdir -p "$reports"
# pskv reports a refused allocation as an error, which tests check.
sanitizer_options="log_path='$reports/report':halt_on_error=1:allocator_may_return_null=1"
failed=()

# Runs the command that follows the description $1, and remembers if it fails.
check() {
    local description=$1
    shift
    say "$description"
    "$@" || failed+=("[$description]")
}

conclude() {
    local report
    for report in "$reports"/*; do
        if grep -qsE 'SUMMARY: |(ERROR|FATAL): |WARNING: ThreadSanitizer|runtime error' "$report"; then
            cat "$report" >&2
            failed+=("[${report#"$root"/}]")
        fi
    done
    ((${#failed[@]} == 0)) || die "FAILED: ${failed[*]}"
    say "No findings"
}
