common_sources += files(
  'channel.c',
  'codec.c',
  'control.c',
  'data.c',
  'gather.c',
  'load.c',
  'message.c',
  'parcel.c',
  'stats.c',
)
