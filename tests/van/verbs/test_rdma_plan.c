/* The division of the pin budget. Needs no device. */
#include "van/verbs/plan.h"
#include "van/verbs/wire.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define TEST(name) static void name(void **state __attribute__((unused)))

static struct rdma_needs needs_of(size_t room, size_t endpoints, size_t links_each) {
  return (struct rdma_needs){.room = room,
                             .window = 4 * MIB,
                             .endpoint_count = endpoints,
                             .link_count = endpoints * links_each,
                             .rail_count = 1,
                             .page_size = 4 * KIB,
                             .max_region = SIZE_MAX,
                             .max_work = 32768,
                             .max_receives = 32767,
                             .max_completions = 4194303};
}

/* Also checks what holds of every plan. */
static struct rdma_plan plan_of(const struct rdma_needs *needs) {
  struct rdma_budget budget = rdma_plan_budget(needs);
  size_t links = needs->link_count / needs->endpoint_count;
  struct rdma_plan plan = rdma_plan_endpoint(needs, &budget, links, SIZE_MAX);
  assert_true(plan.transit_size >= 8 * KIB && plan.slot_size >= MIN_SLOT_SIZE);
  assert_int_equal((plan.transit_size | plan.message_size) % needs->page_size, 0);
  assert_true(plan.receive_slots >= 4 && plan.send_slots >= 2);
  assert_true((plan.receive_slots + plan.send_slots) * plan.slot_size <= plan.message_size);
  assert_in_range(plan.depth, MIN_DEPTH, FULL_DEPTH);
  assert_in_range(plan.completions, plan.receive_slots + links * plan.depth,
                  needs->max_completions);
  return plan;
}

static size_t pinned_by(const struct rdma_needs *needs) {
  struct rdma_plan plan = plan_of(needs);
  size_t page = needs->page_size;
  size_t slabs = plan.message_size + plan.transit_size * needs->rail_count;
  return needs->rail_count *
         (page + needs->link_count * rdma_plan_link_charge(plan.depth, page) +
          needs->endpoint_count * (slabs + rdma_plan_endpoint_charge(&plan, page)));
}

TEST(two_peers_fit_in_64_kib_on_a_joint_node_too) {
  for (size_t endpoints = 1; endpoints <= 2; endpoints++) {
    struct rdma_needs needs = needs_of(64 * KIB, endpoints, 2);
    assert_in_range(pinned_by(&needs), 32 * KIB, 64 * KIB);
  }
}

TEST(half_of_a_larger_limit_is_left_for_the_caller) {
  for (size_t room = 2 * MIB; room <= 4 * GIB; room += room / 3)
    for (size_t links = 1; links * 64 * KIB <= room && links <= 4096; links *= 2) {
      struct rdma_needs needs = needs_of(room, 2, links);
      assert_true(pinned_by(&needs) <= room / 2);
    }
}

TEST(the_vans_of_all_rails_share_one_budget) {
  for (size_t rails = 2; rails <= 8; rails++)
    for (size_t room = 8 * MIB; room <= 4 * GIB; room *= 2) {
      struct rdma_needs needs = needs_of(room, 2, 4);
      needs.rail_count = rails;
      assert_true(pinned_by(&needs) <= room / 2);
      needs.room = SIZE_MAX;
      needs.pool_size = room;
      struct rdma_plan plan = plan_of(&needs);
      assert_true(rails * 2 * rdma_plan_slabs(&plan) <= room);
    }
}

TEST(slabs_shrink_before_queues) {
  struct rdma_needs needs = needs_of(8 * MIB, 1, 16);
  struct rdma_plan plan = plan_of(&needs);
  assert_int_equal(plan.depth, FULL_DEPTH);
  assert_true(plan.receive_slots >= AMPLE_RECEIVE_SLOTS);
  assert_in_range(plan.transit_size, 2 * MIB, 4 * MIB);
}

TEST(the_pool_size_caps_the_slabs) {
  for (size_t size = 24 * KIB; size <= GIB; size += size / 3) {
    struct rdma_needs needs = needs_of(SIZE_MAX, 2, 8);
    needs.pool_size = size;
    struct rdma_plan plan = plan_of(&needs);
    assert_true(2 * rdma_plan_slabs(&plan) <= size);
  }
}

TEST(thousands_of_peers_fit_a_small_device) {
  struct rdma_needs needs = needs_of(SIZE_MAX, 1, 4096);
  needs.max_completions = 32767;
  needs.max_region = 2 * MIB;
  needs.max_receives = 100;
  struct rdma_plan plan = plan_of(&needs);
  assert_true(plan.transit_size <= 2 * MIB && plan.message_size <= 2 * MIB);
  assert_int_equal(plan.receive_slots, 100);
}

TEST(no_room_gives_the_smallest_plan_whatever_the_page_size) {
  for (size_t page = 4 * KIB; page <= 64 * KIB; page *= 4) {
    struct rdma_needs needs = needs_of(0, 1, 2);
    needs.page_size = page;
    struct rdma_plan plan = plan_of(&needs);
    assert_int_equal(rdma_plan_slabs(&plan), page + max_size(page, 8 * KIB));
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(two_peers_fit_in_64_kib_on_a_joint_node_too),
      cmocka_unit_test(half_of_a_larger_limit_is_left_for_the_caller),
      cmocka_unit_test(the_vans_of_all_rails_share_one_budget),
      cmocka_unit_test(slabs_shrink_before_queues),
      cmocka_unit_test(the_pool_size_caps_the_slabs),
      cmocka_unit_test(thousands_of_peers_fit_a_small_device),
      cmocka_unit_test(no_room_gives_the_smallest_plan_whatever_the_page_size),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
