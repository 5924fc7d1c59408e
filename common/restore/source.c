#include "common/restore/source.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/model/optimizer.h"

void pskv_codec_saved_file(pskv_codec *codec, const char *folder, pskv_saved_file *file)
{
    pskv_file_name name = {""};
    if (!codec->reading)
        pskv_text_copy(name.text, sizeof name.text, strrchr(file->path, '/') + 1);
    pskv_codec_text(codec, name.text, sizeof name.text);
    pskv_codec_array(codec, &file->identity, sizeof file->identity);
    pskv_codec_text(codec, file->digest.sha256, sizeof file->digest.sha256);
    if (!codec->reading)
        return;
    file->path = pskv_memory_string(pskv_path_join(folder, name.text).text);
    file->descriptor = -1;
}

static void code_fields(pskv_codec *codec, pskv_source *source)
{
    uint64_t count = source->num_pieces;
    pskv_codec_load(codec, &source->key);
    pskv_codec_bool(codec, &source->has_values_only);
    pskv_codec_u64(codec, &source->saved_ttl);
    pskv_codec_u64(codec, &count);
    codec->failed |= codec->reading && count > codec->input.size / sizeof(pskv_saved_piece);
    source->num_pieces = codec->failed ? 0 : count;
}

void pskv_source_write(pskv_codec *codec, const pskv_source *source)
{
    pskv_source copy = *source;
    code_fields(codec, &copy);
    for (size_t i = 0; i < source->num_pieces; i++) {
        pskv_saved_piece piece = source->pieces[i];
        pskv_saved_file file = source->files[piece.file];
        pskv_codec_array(codec, &piece, sizeof piece);
        pskv_codec_saved_file(codec, NULL, &file);
    }
}

void pskv_source_read(pskv_codec *codec, const char *folder, uint32_t num_partitions,
                      pskv_source *source)
{
    *source = (pskv_source){0};
    code_fields(codec, source);
    pskv_saved_piece *pieces = pskv_memory_new(source->num_pieces, sizeof *pieces);
    pskv_saved_file *files = pskv_memory_new(source->num_pieces, sizeof *files);
    for (uint32_t i = 0; i < source->num_pieces; i++) {
        pskv_codec_array(codec, &pieces[i], sizeof *pieces);
        pskv_codec_saved_file(codec, folder, &files[i]);
        pieces[i].file = i;
        codec->failed |=
            (pieces[i].count | pieces[i].num_candidates | pieces[i].num_removed) > UINT32_MAX;
    }
    source->pieces = pieces;
    source->files = files;
    pskv_saved_key *saved = &source->key.saved;
    codec->failed = codec->failed || source->key.kind != PSKV_LOAD_KEY ||
                    !pskv_key_check_placement(&saved->spec, num_partitions) ||
                    source->key.chunk >= saved->spec.num_chunks ||
                    pskv_optimizer_import(&saved->last, &saved->last, NULL) != PSKV_OK;
}

void pskv_source_free(pskv_source *source)
{
    for (size_t i = 0; i < source->num_pieces; i++)
        free(source->files[i].path);
    free((void *)source->files);
    free((void *)source->pieces);
    pskv_key_clear(&source->key.saved.spec);
    *source = (pskv_source){0};
}
