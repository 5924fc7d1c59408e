common_sources += files('message.c')
