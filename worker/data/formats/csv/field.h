/* Turns the fields of a CSV row into the numbers of a batch. */
#pragma once

#include "worker/data/formats/csv/layout.h"

/* Makes room in `rows` for one more. */
pskv_status pskv_csv_begin_row(const pskv_dataset *dataset, pskv_rows *rows, pskv_error *error);
/* Takes the next of `fields`, which is in `column`. A PSKV_ERR_DATA names that column. */
pskv_status pskv_csv_parse_field(const pskv_dataset *dataset, const pskv_csv_layout *layout,
                                 size_t column, pskv_csv_fields *fields, pskv_rows *rows,
                                 pskv_error *error);
