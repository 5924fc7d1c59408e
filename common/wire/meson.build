common_sources += files(
  'channel.c',
  'codec.c',
  'control.c',
  'data.c',
  'message.c',
  'parcel.c',
  'stats.c',
)
