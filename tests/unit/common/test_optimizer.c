#include <math.h>

#include "common/base/memory.h"
#include "common/model/optimizer.h"
#include "tests/unit/support/unit.h"

static pskv_optimizer defaults(pskv_rule rule)
{
    pskv_optimizer optimizer = PSKV_OPTIMIZER_INIT;
    CU_ASSERT(pskv_optimizer_defaults(rule, &optimizer, NULL) == PSKV_OK);
    return optimizer;
}

static void check_refused(const pskv_optimizer *given, const char *message)
{
    pskv_optimizer checked = {.lr = 77};
    pskv_error error = {0};
    CU_ASSERT(pskv_optimizer_import(given, &checked, &error) == PSKV_ERR_ARGUMENT);
    ASSERT_CONTAINS(error.message, message);
    CU_ASSERT(checked.lr == 77);
}

static void defaults_are_those_of_pytorch_and_mxnet(void)
{
    pskv_optimizer o = defaults(PSKV_RULE_SGD);
    CU_ASSERT(o.lr == 1e-3 && o.momentum == 0 && o.weight_decay == 0);
    o = defaults(PSKV_RULE_ADAM);
    CU_ASSERT(o.lr == 1e-3 && o.beta1 == 0.9 && o.beta2 == 0.999 && o.eps == 1e-8);
    o.rule = PSKV_RULE_ADAMW;
    o.weight_decay = 0.01;
    pskv_optimizer adamw = defaults(PSKV_RULE_ADAMW);
    CU_ASSERT(pskv_optimizer_equal(&o, &adamw));
    o = defaults(PSKV_RULE_ADAGRAD);
    CU_ASSERT(o.lr == 0.01 && o.eps == 1e-10);
    o = defaults(PSKV_RULE_RMSPROP);
    CU_ASSERT(o.lr == 0.01 && o.alpha == 0.99 && o.eps == 1e-8);
    o = defaults(PSKV_RULE_FTRL);
    CU_ASSERT(o.lr == 0.1 && o.l1 == 0.01 && o.beta == 1);
    for (pskv_rule rule = PSKV_RULE_ASSIGN; rule <= PSKV_RULE_FTRL; rule++) {
        pskv_optimizer given = defaults(rule);
        CU_ASSERT(given.rescale == 1 && given.clip == 0);
        CU_ASSERT(pskv_optimizer_import(&given, &o, NULL) == PSKV_OK);
        CU_ASSERT(pskv_optimizer_equal(&given, &o));
    }
}

static void bad_values_are_named(void)
{
#define AT(field) offsetof(pskv_optimizer, field)
    static const struct {
        pskv_rule rule;
        size_t offset;
        double value;
        const char *message;
    } cases[] = {
        {PSKV_RULE_SGD, AT(lr), -0.1, "SGD: lr must be 0 or more, not -0.1"},
        {PSKV_RULE_SGD, AT(lr), NAN, "lr must be a finite number, not nan"},
        {PSKV_RULE_SGD, AT(momentum), -1, "momentum must be 0 or more"},
        {PSKV_RULE_SGD, AT(dampening), 1.5, "dampening must be from 0 to 1"},
        {PSKV_RULE_ADAM, AT(beta1), 1, "Adam: beta1 must be at least 0 and below 1, not 1"},
        {PSKV_RULE_ADAMW, AT(beta2), -0.5, "AdamW: beta2 must be at least 0"},
        {PSKV_RULE_ADAMW, AT(weight_decay), INFINITY, "weight_decay must be a finite number"},
        {PSKV_RULE_ADAGRAD, AT(lr_decay), -1, "lr_decay must be"},
        {PSKV_RULE_ADAGRAD, AT(initial_accumulator_value), -1, "initial_accumulator_value must"},
        {PSKV_RULE_RMSPROP, AT(alpha), 1.0000001, "alpha must be from 0 to 1, not 1.0000001"},
        {PSKV_RULE_RMSPROP, AT(eps), -1e-8, "eps must be 0 or more, not -1e-08"},
        {PSKV_RULE_FTRL, AT(l1), -1, "FTRL: l1 must be"},
        {PSKV_RULE_FTRL, AT(beta), -1, "FTRL: beta must be"},
        {PSKV_RULE_ADD, AT(rescale), 0, "Add: rescale must be a factor such as 1"},
        {PSKV_RULE_ASSIGN, AT(clip), -2, "Assign: clip must be 0 or more"},
    };
    for (size_t i = 0; i < PSKV_COUNT(cases); i++) {
        pskv_optimizer given = defaults(cases[i].rule);
        memcpy((char *)&given + cases[i].offset, &cases[i].value, sizeof(double));
        check_refused(&given, cases[i].message);
    }
    pskv_optimizer given = defaults(PSKV_RULE_SGD);
    given.nesterov = 1;
    check_refused(&given, "nesterov needs a momentum");
    given.momentum = given.dampening = 0.5;
    check_refused(&given, "no dampening");
    given.rule = 99;
    check_refused(&given, "no update rule number 99");
    given.size = 0;
    check_refused(&given, "PSKV_OPTIMIZER_INIT");
    CU_ASSERT(pskv_optimizer_defaults(PSKV_RULE_SGD, &given, NULL) == PSKV_ERR_ARGUMENT);
    CU_ASSERT(pskv_optimizer_defaults(PSKV_RULE_SGD, NULL, NULL) == PSKV_ERR_ARGUMENT);
    given.size = sizeof given;
    CU_ASSERT(pskv_optimizer_defaults(99, &given, NULL) == PSKV_ERR_ARGUMENT);
}

static void import_clears_what_the_rule_does_not_use(void)
{
    pskv_optimizer plain = defaults(PSKV_RULE_ADAM), given = plain, none = {0};
    plain.amsgrad = 1;
    given.amsgrad = 5;
    given.momentum = NAN;
    given.nesterov = 1;
    CU_ASSERT(pskv_optimizer_import(&given, &given, NULL) == PSKV_OK);
    CU_ASSERT(given.momentum == 0 && given.amsgrad == 1 && pskv_optimizer_equal(&given, &plain));
    given.clip = 1;
    CU_ASSERT(!pskv_optimizer_equal(&given, &plain));
    CU_ASSERT(pskv_optimizer_import(NULL, &given, NULL) == PSKV_OK);
    CU_ASSERT(given.size == sizeof given && pskv_optimizer_equal(&given, &none));
}

static void an_older_struct_is_not_overrun(void)
{
    union {
        pskv_optimizer optimizer;
        unsigned char bytes[sizeof(pskv_optimizer)];
    } old;
    size_t size = offsetof(pskv_optimizer, eps);
    memset(&old, 0xff, sizeof old);
    old.optimizer.size = size;
    CU_ASSERT(pskv_optimizer_defaults(PSKV_RULE_ADAM, &old.optimizer, NULL) == PSKV_OK);
    CU_ASSERT(old.optimizer.size == size && old.optimizer.beta2 == 0.999);
    for (size_t i = size; i < sizeof old; i++)
        CU_ASSERT(old.bytes[i] == 0xff);
    pskv_optimizer checked, expected = defaults(PSKV_RULE_ADAM);
    old.optimizer.lr = expected.lr = 0.5;
    CU_ASSERT(pskv_optimizer_import(&old.optimizer, &checked, NULL) == PSKV_OK);
    CU_ASSERT(checked.size == sizeof checked && pskv_optimizer_equal(&checked, &expected));
}

static void a_newer_struct_may_not_use_its_new_fields(void)
{
    struct {
        pskv_optimizer known;
        double later;
    } newer = {{.size = sizeof newer}, 3};
    pskv_optimizer checked;
    CU_ASSERT(pskv_optimizer_defaults(PSKV_RULE_SGD, &newer.known, NULL) == PSKV_OK);
    CU_ASSERT(newer.known.size == sizeof newer && newer.later == 0);
    CU_ASSERT(pskv_optimizer_import(&newer.known, &checked, NULL) == PSKV_OK);
    newer.later = 1;
    check_refused(&newer.known, "newer than pskv");
}

static void integers_take_only_exact_rules(void)
{
    pskv_error error;
    for (pskv_rule rule = PSKV_RULE_NONE; rule <= PSKV_RULE_FTRL; rule++) {
        pskv_optimizer o = defaults(rule);
        CU_ASSERT(pskv_optimizer_check_dtype(&o, PSKV_BFLOAT16, &error) == PSKV_OK);
        CU_ASSERT((pskv_optimizer_check_dtype(&o, PSKV_INT32, &error) == PSKV_OK) ==
                  (rule <= PSKV_RULE_ADD));
    }
    ASSERT_CONTAINS(error.message, "FTRL cannot update int32 values");
    pskv_optimizer add = defaults(PSKV_RULE_ADD);
    add.rescale = 2;
    CU_ASSERT(pskv_optimizer_check_dtype(&add, PSKV_INT64, &error) == PSKV_ERR_ARGUMENT);
    ASSERT_CONTAINS(error.message, "Add cannot rescale or clip int64");
}

static void descriptions_show_what_was_chosen(void)
{
    pskv_optimizer o = defaults(PSKV_RULE_SGD);
    CU_ASSERT_STRING_EQUAL(pskv_optimizer_describe(&o).text, "SGD(lr=0.001)");
    o.lr = 0.1 + 0.2;
    o.momentum = 0.9;
    o.nesterov = 1;
    CU_ASSERT_STRING_EQUAL(pskv_optimizer_describe(&o).text,
                           "SGD(lr=0.30000000000000004, momentum=0.9, nesterov=true)");
    o = defaults(PSKV_RULE_ADD);
    CU_ASSERT_STRING_EQUAL(pskv_optimizer_describe(&o).text, "Add");
    o.clip = 100;
    CU_ASSERT_STRING_EQUAL(pskv_optimizer_describe(&o).text, "Add(clip=100)");
    o = defaults(PSKV_RULE_NONE);
    CU_ASSERT_STRING_EQUAL(pskv_optimizer_describe(&o).text, "none");
}

static void state_bytes_count_master_weights_and_slots(void)
{
    pskv_optimizer o = defaults(PSKV_RULE_SGD);
    CU_ASSERT(pskv_optimizer_state_bytes(&o, PSKV_FLOAT32) == 0);
    CU_ASSERT(pskv_optimizer_state_bytes(&o, PSKV_FLOAT16) == 4);
    o = defaults(PSKV_RULE_ADAM);
    CU_ASSERT(pskv_optimizer_state_bytes(&o, PSKV_FLOAT64) == 16);
    o.amsgrad = 1;
    CU_ASSERT(pskv_optimizer_state_bytes(&o, PSKV_BFLOAT16) == 16);
    o = defaults(PSKV_RULE_ASSIGN);
    CU_ASSERT(pskv_optimizer_state_bytes(&o, PSKV_FLOAT16) == 0);
}

UNIT_CASES(UNIT_CASE(defaults_are_those_of_pytorch_and_mxnet), UNIT_CASE(bad_values_are_named),
           UNIT_CASE(import_clears_what_the_rule_does_not_use),
           UNIT_CASE(an_older_struct_is_not_overrun),
           UNIT_CASE(a_newer_struct_may_not_use_its_new_fields),
           UNIT_CASE(integers_take_only_exact_rules), UNIT_CASE(descriptions_show_what_was_chosen),
           UNIT_CASE(state_bytes_count_master_weights_and_slots))
