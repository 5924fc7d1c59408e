/* What becomes of pushes that must wait for the rest of their round.
 *
 * While the server has room, the partition keeps them, and sends receipts so that their workers can
 * send more. Without room it defers them: it drops their bytes, which the workers still have, and
 * invites them again once every push of the round has been announced. So memory is bounded, no
 * order of pushes can deadlock, and sums are always in rank order. */
#pragma once

#include "server/partition/partition.h"

/* Call it after events, and at the deadline. `active_us` is when the server last had work. Both
 * also cover observers' parked requests. */
void pskv_holding_review(pskv_partition *partition, uint64_t active_us);
uint64_t pskv_holding_deadline(const pskv_partition *partition, uint64_t active_us);

/* In a backup, does as its primary has decided. False if that makes no sense here. */
bool pskv_holding_follow(pskv_partition *partition, pskv_decision decision);
/* In a backup that has taken over, and cannot know which receipts were sent. */
void pskv_holding_take_over(pskv_partition *partition);
